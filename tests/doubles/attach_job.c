// Jobs to attach to: `attach_job MODE [THREADS]`. Each prints "ready", checks itself until SIGUSR1, and prints "done".
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? 0 : (puts("failed: " #condition), exit(1), 0))

static volatile sig_atomic_t finished, counted;
static void finish(int signal) { finished = 1; }
static void count(int signal) { counted++; }
static void ready(void) { puts("ready"), fflush(stdout); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void *allocate(void *unused) {
    unsigned char *blocks[256] = {0};
    for (uint32_t random = 1; !finished; random = random * 1664525 + 1013904223) {
        unsigned slot = random >> 24;
        CHECK(!blocks[slot] || *blocks[slot] == slot);
        free(blocks[slot]);
        *(blocks[slot] = malloc(1 + (random >> 8) % 8192)) = slot;
    }
    return NULL;
}

static void think(int rounds) { for (volatile int i = 0; i < rounds; i++) {} }
static int visit(struct dl_phdr_info *object, size_t size, void *unused) { return think(200), 0; }

static void *load(void *unused) {
    while (!finished) {
        void *library = dlopen("libm.so.6", RTLD_NOW);
        CHECK(library && dlsym(library, "cos") && !dlclose(library));
        dl_iterate_phdr(visit, NULL);
        think(5000);
    }
    return NULL;
}

// Keeps values in errno, a scratch register, the flags, the red zone and the whole width of a vector register.
static void *hold_registers(void *unused) {
#ifdef __x86_64__
    uint64_t before[4] = {1, 2, 3, 4}, after[4], scratch, red_zone;
    int has_avx = __builtin_cpu_supports("avx");
    errno = ENOTTY;
    memcpy(after, before, 32);
    if (has_avx) __asm__ volatile("vmovdqu %0, %%ymm7" : : "m"(before) : "xmm7");
    __asm__ volatile("movq $77, -128(%%rsp); movq $55, %%r11; std\n"
                     "1: cmpl $0, %2; je 1b\n"
                     "movq -128(%%rsp), %1; pushf; pop %0; cld; andq $0x400, %0; addq %%r11, %0"
                     : "=&r"(scratch), "=&r"(red_zone) : "m"(finished) : "r11", "memory");
    if (has_avx) __asm__ volatile("vmovdqu %%ymm7, %0" : "=m"(after));
    CHECK(errno == ENOTTY && scratch == 0x400 + 55 && red_zone == 77 && !memcmp(before, after, 32));
#else
    uint8_t before[256], after[256];
    uint64_t scratch, carry, width = 16, lanes = 16;
    for (int i = 0; i < 256; i++) before[i] = i;
    errno = ENOTTY;
#define SPIN "mov x7, 55; cmp xzr, xzr\n1: ldr w9, %4; cbz w9, 1b\nmov %0, x7; cset %1, cs\n"
#define OPERANDS : "=&r"(scratch), "=&r"(carry), "+&r"(width), "+&r"(lanes) \
                 : "m"(finished), "r"(before), "r"(after) : "x7", "x9", "v7", "cc", "memory"
    if (getauxval(AT_HWCAP) & 1 << 22)
        __asm__ volatile(".arch_extension sve\nldr z7, [%5]; ptrue p3.b\n" SPIN "str z7, [%6]; cntb %2; cntp %3, p3, p3.b" OPERANDS);
    else __asm__ volatile("ldr q7, [%5]\n" SPIN "str q7, [%6]" OPERANDS);
    CHECK(errno == ENOTTY && scratch == 55 && carry == 1 && lanes == width && !memcmp(before, after, width));
#endif
    return NULL;
}

static void *wait_for_signal(void *unused) {
    sigset_t blocked, open;
    sigemptyset(&blocked), sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, &open);
    while (!finished) sigsuspend(&open);
    pthread_sigmask(SIG_SETMASK, &open, NULL);
    return NULL;
}

static void *doze(void *unused) {
    while (!finished) usleep(10000);
    return NULL;
}

// Set by attach_library.c while its constructor runs.
volatile int is_half_loaded;

// Each child loads a library, which hangs or aborts if it has inherited the loader locked or half changed.
static void *fork_and_load(void *unused) {
    int status;
    while (!finished) {
        pid_t child = fork();
        if (!child) alarm(30), _exit(is_half_loaded || !dlopen("libm.so.6", RTLD_NOW));
        usleep(200);
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    return NULL;
}

// One thread sleeps with a mutex, and the other waits for it with the loader's lock, from some time into that sleep.
static pthread_mutex_t contested = PTHREAD_MUTEX_INITIALIZER;
static int take_contested(struct dl_phdr_info *object, size_t size, void *unused) {
    return pthread_mutex_lock(&contested), pthread_mutex_unlock(&contested), 1;
}
static void *want_contested(void *unused) {
    for (unsigned round = 0; !finished; round++) think(round * 7919 % 1000000), dl_iterate_phdr(take_contested, NULL);
    return NULL;
}
static void hold_contested(void) {
    while (!finished) pthread_mutex_lock(&contested), usleep(2000), pthread_mutex_unlock(&contested), usleep(1);
}

static void *stay_in_libc(void *unused) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock), ready(), pthread_mutex_lock(&lock);
    return NULL;
}

static int doze_in_callback(struct dl_phdr_info *object, size_t size, void *unused) { return ready(), doze(NULL), 1; }
static void doze_when_ready(int signal) { ready(), doze(NULL); }

static void add_filter(void) {
    struct { uint16_t code; uint8_t yes, no; uint32_t result; } allow_all = {6, 0, 0, 0x7fff0000};
    struct { unsigned short length; void *code; } program = {1, &allow_all};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, 2, &program, 0, 0));
}

int main(int argc, char **argv) {
#define MODE(name) (!strcmp(argv[1], name))
    static char signal_stack[1 << 18];
    pthread_t threads[16];
    stack_t stack = {.ss_sp = signal_stack, .ss_size = sizeof signal_stack};
    sigset_t mask;
    // `filtered COMMAND...` runs a command under a seccomp filter, as a container's runtime does.
    if (MODE("filtered")) return add_filter(), execvp(argv[2], argv + 2);
    int others = argc > 2 ? atoi(argv[2]) - 1 : 0;
    sigaltstack(&stack, NULL);
    signal(SIGUSR1, finish), signal(SIGRTMIN, count);

    void *(*work)(void *) = MODE("malloc") ? allocate : MODE("dlopen") ? load : MODE("registers") ? hold_registers
                          : MODE("signal") ? wait_for_signal : MODE("fork") ? fork_and_load
                          : MODE("contest") ? want_contested : doze;
    for (int i = 0; i < others; i++) pthread_create(&threads[i], NULL, work, NULL);
    if (MODE("protected")) prctl(PR_SET_DUMPABLE, 0);
    if (MODE("seccomp")) add_filter();
    if (getenv("PTRACER")) prctl(0x59616d61, atol(getenv("PTRACER")), 0, 0, 0);

    double began = now();
    if (MODE("locked")) stay_in_libc(NULL);
    else if (MODE("callback")) dl_iterate_phdr(doze_in_callback, NULL);
    else if (MODE("handler")) signal(SIGUSR2, doze_when_ready), raise(SIGUSR2);
    else if (MODE("coroutine")) {
        ucontext_t back, small;
        getcontext(&small);
        small.uc_stack = (stack_t){.ss_sp = (char *)malloc(1 << 20) + (1 << 19), .ss_size = 32 << 10};
        small.uc_link = &back;
        makecontext(&small, (void (*)(void))doze_when_ready, 0);
        swapcontext(&back, &small);
    } else if (ready(), MODE("sleep")) CHECK(!nanosleep(&(struct timespec){3}, NULL) && now() - began >= 3 && now() - began < 3.9);
    else if (MODE("poll")) CHECK(!poll(NULL, 0, 3000) && now() - began >= 3 && now() - began < 3.9);
    else if (MODE("epoll")) CHECK(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1) < 0 && finished);
    else if (MODE("exec")) usleep(atoi(getenv("DELAY"))), signal(SIGUSR1, SIG_IGN), execl(argv[0], argv[0], "doze", NULL);
    else if (MODE("contest")) hold_contested();
    else work(NULL);

    for (int i = 0; i < others; i++) pthread_join(threads[i], NULL);
    sigaltstack(NULL, &stack), sigprocmask(SIG_BLOCK, NULL, &mask);
    CHECK(stack.ss_sp == signal_stack && !sigismember(&mask, SIGTERM));
    if (counted) printf("%d signals\n", counted);
    return puts("done"), 0;
}
