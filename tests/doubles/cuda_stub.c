/* A stand-in for the toolkit's stubs/libcuda.so, which is there to link against: every call fails alike. */
enum { STUB_LIBRARY = 34 };

int cuInit(unsigned flags) { (void)flags; return STUB_LIBRARY; }
int cuDriverGetVersion(int *version) { (void)version; return STUB_LIBRARY; }
