// It keeps no register: the thread's own come back from the frame. `rbx` is the request, `r12` and `r13` are the
// address and the value of `errno`, `r14` is the entry point, `r15` the fork guard's state, and `rbp` the handle.

    mov rbx, rdi
    push rax
    call [rbx + {errno_location}]
    mov r12, rax
    mov r13d, [rax]
    mov r14, [rbx + {entry}]
    mov rdi, [rbx + {load_lock}]
    call 22f
    test eax, eax
    jnz 9f
    cmp qword ptr [rbx + {dlopen}], 0
    je 6f
    // Holds new forks back, and waits for those that are under way.
    xor ebp, ebp
    mov r15, [rbx + {guard}]
    lock inc dword ptr [r15 + {is_loading}]
    mov r8d, {most_waits}
3:  lea rdi, [r15 + {forks}]
    mov edx, [rdi]
    test edx, edx
    jz 4f
    dec r8d
    js 5f
    mov eax, {futex}
    mov esi, {wait}
    lea r10, [rbx + {millisecond}]
    syscall
    jmp 3b
    // This lock is held only while no fork can happen, because a child would inherit it.
4:  mov rdi, [rbx + {list_lock}]
    call 22f
    test eax, eax
    jnz 5f
    mov qword ptr [rbx + {outcome}], {not_loaded}
    lea rdi, [rbx + {path}]
    mov rsi, [rbx + {mode}]
    call [rbx + {dlopen}]
    mov rbp, rax
    mov rdi, [rbx + {list_lock}]
    call 23f
    // Lets forks go on.
5:  lea rdi, [r15 + {is_loading}]
    mov dword ptr [rdi], 0
    mov eax, {futex}
    mov esi, {wake}
    mov edx, 0x7fffffff
    syscall
    test rbp, rbp
    jz 7f
    // A handle is a `link_map`, which starts with the library's bias.
    add r14, [rbp]
6:  lea rdi, [rbx + {argument}]
    call r14
    mov [rbx + {result}], rax
    mov qword ptr [rbx + {outcome}], {called}
    jmp 8f
7:  cmp qword ptr [rbx + {outcome}], {not_loaded}
    jne 8f
    mov rax, [rbx + {dlerror}]
    test rax, rax
    jz 8f
    call rax
    mov [rbx + {result}], rax
8:  mov rdi, [rbx + {load_lock}]
    call 23f
9:  mov [r12], r13d
    mov eax, {close}
    mov rdi, [rbx + {descriptor}]
    syscall
    // This page cannot unmap itself, so libc's `syscall; ret` does, and returns into the frame.
    pop rax
    mov eax, {munmap}
    lea rdi, [rip + 2b]
    mov esi, {page}
    jmp [rbx + {system_call}]
    // Two functions, which lock and unlock the mutex at `rdi` unless that is 0. They return 0 on success.
22: mov rcx, [rbx + {lock}]
    lea rsi, [rbx + {deadline}]
    jmp 24f
23: mov rcx, [rbx + {unlock}]
24: xor eax, eax
    test rdi, rdi
    jz 25f
    jmp rcx
25: ret
