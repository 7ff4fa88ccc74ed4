// The stack pointer is at the signal frame that holds the first call's result. `x19` is the part of that result which
// the second call repeats, and `x20` is libc's `svc; ret`. An error leaves the result as it is, as in the kernel.

    svc 0
    subs x0, x0, x19
    b.le 3f
    ldr x1, [sp, {result}]
    add x1, x1, x0
    str x1, [sp, {result}]
    // This page cannot unmap itself, so libc does, and returns into the frame. BTI lets only `ret` go into a function.
3:  mov x8, {munmap}
    adr x0, 2b
    mov x1, {page}
    ret x20
