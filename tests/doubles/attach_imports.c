// Stands in for PyTorch's library by its 16,384 imports, which take the tracer a while to go through.
#define TIMES_4(each, name) each(name##0) each(name##1) each(name##2) each(name##3)
#define TIMES_16(each, name) TIMES_4(each, name##0) TIMES_4(each, name##1) TIMES_4(each, name##2) TIMES_4(each, name##3)
#define TIMES_64(each, name) TIMES_16(each, name##0) TIMES_16(each, name##1) TIMES_16(each, name##2) TIMES_16(each, name##3)
#define TIMES_256(each, name) TIMES_64(each, name##0) TIMES_64(each, name##1) TIMES_64(each, name##2) TIMES_64(each, name##3)
#define TIMES_1K(each, name) TIMES_256(each, name##0) TIMES_256(each, name##1) TIMES_256(each, name##2) TIMES_256(each, name##3)
#define TIMES_4K(each, name) TIMES_1K(each, name##0) TIMES_1K(each, name##1) TIMES_1K(each, name##2) TIMES_1K(each, name##3)
#ifdef __x86_64__
#define IMPORT(name) __asm__(".weak " #name "; call " #name "@PLT");
#else
#define IMPORT(name) __asm__(".weak " #name "; bl " #name);
#endif
TIMES_4K(IMPORT, a) TIMES_4K(IMPORT, b) TIMES_4K(IMPORT, c) TIMES_4K(IMPORT, d)
