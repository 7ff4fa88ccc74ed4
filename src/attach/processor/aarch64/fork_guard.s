// It starts with a function that registers the handlers. That takes `__register_atfork` and libc's `svc; ret`.

    mov x16, x0
    mov x19, x1
    mov x20, x30
    adr x0, 3f
    adr x1, 6f
    adr x2, 7f
    mov x3, 0
    blr x16
    mov x8, {getpid}
    mov x30, x20
    ret x19
    // Before a fork. It waits for a second at a time, and in the end goes ahead, so that it cannot hang the job.
3:  mov x9, x30
    mov w10, {most_waits}
4:  mov w4, 1
    bl 9f
    add x0, x5, {is_loading}
    ldar w1, [x0]
    cbz w1, 5f
    subs w10, w10, 1
    b.mi 5f
    mov w4, -1
    bl 9f
    mov x8, {futex}
    mov x1, {wait}
    mov x2, 1
    adr x3, 8f
    svc 0
    b 4b
5:  ret x9
    // After it, in the child, where both fields start again from 0.
7:  adr x5, 2b
    add x5, x5, {page}
    str xzr, [x5]
    ret
    // After it, in the parent. From its second line on, it adds `w4` to the forks, and leaves the state in `x5`.
6:  mov w4, -1
9:  adr x5, 2b
    add x5, x5, {page}
    add x6, x5, {forks}
22: ldaxr w2, [x6]
    add w2, w2, w4
    stlxr w3, w2, [x6]
    cbnz w3, 22b
    ret
    .balign 8
8:  .quad 1, 0
