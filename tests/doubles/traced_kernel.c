// Stands in for the kernel's side of the driver. Preloaded after the tracer. Its ioctl calls succeed, and it keeps the
// table of handles that queries read. With STANDIN_ODD_LAYOUT it knows none of those queries. With
// STANDIN_BUSY_DRIVER each takes a millisecond.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ALLOCATE = 0x2b, CONTROL = 0x2a, FREE = 0x29, DUPLICATE = 0x34, HOST_MEMORY = 0x3e, GPU_MEMORY = 0x40, DEVICE = 0x80 };
enum { FIRST_HANDLE = 0x5c000000, MOST = 1 << 20, NOT_SUPPORTED = 0x56, NO_SUCH_OBJECT = 0x57 };

struct control {
    uint32_t root, object, command, flags, *parameters, size, status;
};

static struct object { uint32_t class, parent, pages; } objects[MOST];
static uint32_t highest;

// Handles outside the table share one entry, which no query sees.
static struct object *object(uint32_t handle) {
    static struct object outside;
    return handle - FIRST_HANDLE < MOST ? &objects[handle - FIRST_HANDLE] : (outside.class = 0, &outside);
}

static uint32_t control(struct control *call) {
    uint32_t *words = call->parameters;
    if (call->command == 0x275 && call->size == 268)
        sprintf((char *)&words[2], "GPU-%08x-0000-0000-0000-000000000000", words[0] - 0x500);
    if (call->command == 0x201 && call->size == 128)
        for (int i = 0; i < 32; i++) words[i] = i < 4 ? 0x500 + i : -1;
    if (call->command == 0x205 && call->size == 32) words[2] = 7 + words[0] - 0x500;
    if (call->command != 0xd02 && call->command != 0x410110) return 0;
    if (call->size != 16 || getenv("STANDIN_ODD_LAYOUT")) return NOT_SUPPORTED;
    if (getenv("STANDIN_BUSY_DRIVER")) usleep(1000);
    struct object *found = object(call->command == 0xd02 ? words[0] : call->object);
    if (!found->class) return NO_SUCH_OBJECT;
    if (call->command == 0xd02) return words[2] = words[1] == 1 ? found->parent : found->class, 0;
    uint32_t *entry = *(uint32_t **)&words[2];
    return words[0] == 1 && entry[0] == 7 ? entry[1] = found->pages, 0 : NOT_SUPPORTED;
}

int ioctl(int descriptor, unsigned long request, uint32_t *fields) {
    if (descriptor != -4242) return syscall(SYS_ioctl, descriptor, request, fields);
    switch (request & 0xff) {
        case CONTROL: ((struct control *)fields)->status = control((struct control *)fields); break;
        case ALLOCATE:
            if (fields[10]) break;
            *object(fields[2]) = (struct object){fields[3], fields[1], fields[3] == GPU_MEMORY || fields[3] == HOST_MEMORY ? (*(uint64_t **)&fields[4])[8] >> 12 : 0};
            if (fields[2] > highest && fields[2] - FIRST_HANDLE < MOST) highest = fields[2];
            break;
        // The real call names the other process's handle. Here that field is its size in pages.
        case DUPLICATE: *object(fields[2]) = (struct object){GPU_MEMORY, fields[1], fields[4]}; break;
        case FREE:
            for (uint32_t handle = FIRST_HANDLE; object(fields[2])->class == DEVICE && handle <= highest; handle++)
                if (object(handle)->parent == fields[2] && object(handle)->pages) object(handle)->class = 0;
            object(fields[2])->class = 0;
    }
    return 0;
}
