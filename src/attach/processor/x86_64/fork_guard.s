// It starts with a function that registers the handlers. That takes `__register_atfork` and libc's `syscall; ret`.

    mov rax, rdi
    push rsi
    lea rdi, [rip + 3f]
    lea rsi, [rip + 6f]
    lea rdx, [rip + 7f]
    xor ecx, ecx
    call rax
    mov eax, {getpid}
    pop rsi
    jmp rsi
    // Before a fork. It waits for a second at a time, and in the end goes ahead, so that it cannot hang the job.
3:  endbr64
    mov r8d, {most_waits}
4:  lea rdi, [rip + 2b + {page} + {is_loading}]
    lock inc dword ptr [rip + 2b + {page} + {forks}]
    cmp dword ptr [rdi], 0
    je 5f
    dec r8d
    js 5f
    lock dec dword ptr [rip + 2b + {page} + {forks}]
    mov eax, {futex}
    mov esi, {wait}
    mov edx, 1
    lea r10, [rip + 8f]
    syscall
    jmp 4b
5:  ret
    // After it, in the parent.
6:  endbr64
    lock dec dword ptr [rip + 2b + {page} + {forks}]
    ret
    // After it, in the child, where both fields start again from 0.
7:  endbr64
    mov qword ptr [rip + 2b + {page}], 0
    ret
8:  .quad 1, 0
