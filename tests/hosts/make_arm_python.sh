#!/usr/bin/env bash
# make_arm_python.sh FOLDER PYTHON: on Debian for x86-64, with qemu-user, makes two AArch64 Pythons.
#   FOLDER/linux   as on a Neoverse N1 server
#   FOLDER/mac     as on an M2 Mac, simulated by mac/sitecustomize.py
# PYTHON is the development environment's. Nothing outside FOLDER changes, and root is not needed.
set -euo pipefail
command -v qemu-aarch64 >/dev/null || { echo "install qemu-user first" >&2; exit 1; }
rm -rf "$1"
mkdir -p "$1"/{lists/partial,cache/archives/partial,root/proc,site}
folder=$(cd "$1" && pwd) python=$2 project=$(cd "$(dirname "$0")/../.." && pwd)

# Debian's own AArch64 Python, from the machine's package sources, unpacked but not installed.
touch "$folder/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
  -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$folder/cache"
  -o Dir::State::lists="$folder/lists" -o Dir::State::status="$folder/status")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/cache/archives/*.deb; do dpkg --extract "$package" "$folder/root"; done
rm -rf "$folder"/{lists,cache,status}
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"
interpreter=$(readlink -f "$folder/root/usr/bin/python3")

# The linker is a separate program, so this machine's serves, and runs at full speed.
ln -s "$("$python" -c 'import ziglang; print(*ziglang.__path__)')" "$folder/site/ziglang"
"$python" - "$project/pyproject.toml" >"$folder/requirements.txt" <<'PYTHON'
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
extras = (project["optional-dependencies"][name] for name in ("arm", "tune", "onnx"))
print(*(each for each in sum(extras, project["dependencies"]) if "ziglang" not in each), sep="\n")
PYTHON
"$python" -m pip install --quiet --no-compile --target "$folder/site" --only-binary=:all: \
  --python-version "${interpreter##*python}" --platform manylinux2014_aarch64 \
  --platform=manylinux_2_{24,26,27,28,31,34}_aarch64 \
  --requirement "$folder/requirements.txt" onnxruntime pytest hypothesis

# Older versions of QEMU would pass on the x86 machine's file, where LLVM looks for the CPU's name.
printf '%s\t: %s\n' processor 0 Features "fp asimd" "CPU implementer" 0x41 "CPU architecture" 8 \
  "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1 >"$folder/root/proc/cpuinfo"

# Each script is also its Python's `sys.executable`, so child processes need no binfmt_misc.
script() {
  cat >"$folder/$1" <<SCRIPT
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPYCACHEPREFIX="$folder/bytecode"
export PYTHONPATH="$3$project:$folder/site"
exec qemu-aarch64 -cpu $2 -L "$folder/root" -0 "$folder/$1" "$interpreter" "\$@"
SCRIPT
  chmod +x "$folder/$1"
}
script linux neoverse-n1 ""
script mac max,sve=off,pauth=off "$project/tests/hosts/mac:"
