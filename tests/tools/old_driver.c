// What torch asks of NVIDIA's two libraries on a node with four GPUs and a driver for CUDA 12.4.
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int* count) { return *count = 4, 0; }
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12040, 0; }
