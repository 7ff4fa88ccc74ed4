// Stands in for the kernel's side of the driver: its ioctl calls succeed. Preloaded after the tracer.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int descriptor, unsigned long request, void *argument) {
    return descriptor == -4242 ? 0 : syscall(SYS_ioctl, descriptor, request, argument);
}
