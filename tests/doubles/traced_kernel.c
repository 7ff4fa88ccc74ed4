// Stands in for the kernel's side of the driver: its ioctl calls succeed. Preloaded after the tracer.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

struct control {
    uint32_t root, object, command, flags, *parameters, size, status;
};

int ioctl(int descriptor, unsigned long request, struct control *call) {
    if (descriptor != -4242) return syscall(SYS_ioctl, descriptor, request, call);
    if ((request & 0xff) == 0x2a && call->command == 0x275 && call->size == 268)
        sprintf((char *)&call->parameters[2], "GPU-%08x-0000-0000-0000-000000000000", call->parameters[0] - 0x500);
    return 0;
}
