// It keeps no register: the thread's own come back from the frame. `x19` is the request, `x20` and `w21` are the address
// and the value of `errno`, `x22` is the entry point, `x23` the fork guard's state, `x24` the handle, and `x25` the way back.

    mov x19, x0
    mov x25, x30
    ldr x16, [x19, {errno_location}]
    blr x16
    mov x20, x0
    ldr w21, [x0]
    ldr x22, [x19, {entry}]
    ldr x0, [x19, {load_lock}]
    bl 22f
    cbnz w0, 9f
    ldr x0, [x19, {dlopen}]
    cbz x0, 6f
    // Holds new forks back, and waits for those that are under way.
    mov x24, 0
    ldr x23, [x19, {guard}]
    add x0, x23, {is_loading}
    mov w1, 1
    stlr w1, [x0]
    mov w9, {most_waits}
3:  add x0, x23, {forks}
    ldar w2, [x0]
    cbz w2, 4f
    subs w9, w9, 1
    b.mi 5f
    mov x8, {futex}
    mov x1, {wait}
    add x3, x19, {millisecond}
    svc 0
    b 3b
    // This lock is held only while no fork can happen, because a child would inherit it.
4:  ldr x0, [x19, {list_lock}]
    bl 22f
    cbnz w0, 5f
    mov x0, {not_loaded}
    str x0, [x19, {outcome}]
    add x0, x19, {path}
    ldr x1, [x19, {mode}]
    ldr x16, [x19, {dlopen}]
    blr x16
    mov x24, x0
    ldr x0, [x19, {list_lock}]
    bl 23f
    // Lets forks go on.
5:  add x0, x23, {is_loading}
    stlr wzr, [x0]
    mov x8, {futex}
    mov x1, {wake}
    mov x2, 0x7fffffff
    svc 0
    cbz x24, 7f
    // A handle is a `link_map`, which starts with the library's bias.
    ldr x0, [x24]
    add x22, x22, x0
6:  add x0, x19, {argument}
    blr x22
    str x0, [x19, {result}]
    mov x0, {called}
    str x0, [x19, {outcome}]
    b 8f
7:  ldr x0, [x19, {outcome}]
    cmp x0, {not_loaded}
    b.ne 8f
    ldr x16, [x19, {dlerror}]
    cbz x16, 8f
    blr x16
    str x0, [x19, {result}]
8:  ldr x0, [x19, {load_lock}]
    bl 23f
9:  str w21, [x20]
    mov x8, {close}
    ldr x0, [x19, {descriptor}]
    svc 0
    // This page cannot unmap itself, so libc does, and returns into the frame. BTI lets only `ret` go into a function.
    mov x8, {munmap}
    adr x0, 2b
    mov x1, {page}
    mov x30, x25
    ldr x16, [x19, {system_call}]
    ret x16
    // Two functions, which lock and unlock the mutex at `x0` unless that is 0. They return 0 on success.
22: ldr x16, [x19, {lock}]
    add x1, x19, {deadline}
    b 24f
23: ldr x16, [x19, {unlock}]
24: cbz x0, 25f
    br x16
25: ret
