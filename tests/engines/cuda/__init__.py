"""The CUDA back end: compiled by NVRTC, run on a stand-in driver, and run on a GPU where there is one."""
