// The stack pointer is at the signal frame that holds the first call's result. `rbp` is the part of that result which
// the second call repeats, and `rbx` is libc's `syscall; ret`. An error leaves the result as it is, as in the kernel.

    syscall
    sub rax, rbp
    jle 3f
    add [rsp + {result}], rax
    // This page cannot unmap itself, so libc's `syscall; ret` does, and returns into the frame.
3:  mov eax, {munmap}
    lea rdi, [rip + 2b]
    mov esi, {page}
    jmp rbx
