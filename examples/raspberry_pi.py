"""Deploys a blur to a Raspberry Pi, as a shared library called from C.

The kernel is built and checked on this machine, whatever its CPU. With Debian's cross compilers
and qemu-user the C program is built and run here too; without them the commands are printed.
Give a folder as the argument to keep the files.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tedsl
from tedsl import te

# For a Pi 3 on a 32-bit system and a Pi 4 on a 64-bit one: the triple, the CPU and its qemu.
BOARDS = {
    "pi3": ("arm-linux-gnueabihf", "cortex-a53", "qemu-arm"),
    "pi4": ("aarch64-linux-gnu", "cortex-a72", "qemu-aarch64"),
}

# Blurs a 480 x 640 image from standard input to standard output.
PROGRAM = """\
#include <stdio.h>
#include <stdlib.h>
#include "libblur.h"

enum { HEIGHT = 478, WIDTH = 638 };
static uint8_t image[HEIGHT + 2][WIDTH + 2], blurred[HEIGHT][WIDTH];

int main(void) {
    blur_set_num_threads(4);
    // With a workspace of its own, a loop over camera frames allocates nothing.
    void *workspace = malloc(blur_workspace_size(HEIGHT, WIDTH));
    while (fread(image, sizeof image, 1, stdin) == 1) {
        int status = blur(*image, *blurred, HEIGHT, WIDTH, workspace);
        if (status) return status;
        fwrite(blurred, sizeof blurred, 1, stdout);
    }
    free(workspace);
    return 0;
}
"""

# One kernel for every image size: strips of rows in parallel, 16 pixels at a time.
height, width = te.var("height"), te.var("width")
image = te.placeholder((height + 2, width + 2), "uint8", name="image")
across = te.compute(
    (height + 2, width),
    lambda y, x: (image[y, x] + 2 * image[y, x + 1] + image[y, x + 2]).astype("uint16"),
    name="across",
)
blurred = te.compute(
    (height, width),
    lambda y, x: ((across[y, x] + 2 * across[y + 1, x] + across[y + 2, x]) // 16).astype("uint8"),
    name="blurred",
)
s = te.create_schedule(blurred.op)
strip, _ = s[blurred].split(blurred.op.axis[0], factor=8)
s[blurred].parallel(strip)
s[across].compute_at(s[blurred], strip)
for stage in (across, blurred):
    s[stage].vectorize(s[stage].split(stage.op.axis[1], factor=16)[1])

frame = np.random.default_rng(0).integers(0, 256, (480, 640), "uint8")
windows = np.lib.stride_tricks.sliding_window_view(frame, (3, 3))
expected = ((windows * np.outer([1, 2, 1], [1, 2, 1])).sum(axis=(2, 3)) // 16).astype("uint8")

with tempfile.TemporaryDirectory() as scratch:
    for board, (triple, cpu, qemu) in BOARDS.items():
        target = f"llvm -mtriple={triple} -mcpu={cpu}"
        blur = tedsl.build(s, [image, blurred], target=target, name="blur")
        np.testing.assert_array_equal(blur(frame), expected)
        print(f"{board}: the machine code for `{target}` agrees with NumPy")

        folder = Path(sys.argv[1] if sys.argv[1:] else scratch, board)
        folder.mkdir(parents=True, exist_ok=True)
        blur.export_library(folder / "libblur.so")
        (folder / "main.c").write_text(PROGRAM)
        options = ["-O2", "main.c", "./libblur.so", "-o", "blur"]
        build, run = [f"{triple}-gcc", *options], [qemu, "-L", f"/usr/{triple}", "./blur"]
        print("  on the board: ", "gcc", *options, "&& ./blur < frames > blurred")
        print("  on a laptop:  ", *build, "&&", *run, "< frames > blurred")

        if shutil.which(build[0]) and shutil.which(qemu):
            subprocess.run(build, cwd=folder, check=True)
            output = subprocess.check_output(run, cwd=folder, input=frame.tobytes())
            assert output == expected.tobytes()
            print("  built and run here, on four threads: the C program agrees too")
        else:
            print(f"  not run here: that needs the packages gcc-{triple} and qemu-user")
