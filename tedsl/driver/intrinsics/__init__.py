"""Declares a user's tensor intrinsic, and verifies it by running it."""

from tedsl.driver.intrinsics.declare import TensorIntrin, decl_tensor_intrin
