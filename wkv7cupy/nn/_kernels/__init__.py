"""The kernels that only `nn` calls. Each is one short file here, in the form of `light.py`, and its `.cu`."""
