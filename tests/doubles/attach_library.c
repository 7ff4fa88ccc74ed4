// A library to load into a running job. Its entry point spoils what a call may spoil, and starts a thread.
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef UNLOADABLE
extern int no_such_symbol;
int *needs_it = &no_such_symbol;
#endif

#ifdef SLOW
extern volatile int is_half_loaded;

// Makes `dlopen` take a while, so that a busy job is sure to do something meanwhile.
__attribute__((constructor)) static void dawdle(void) {
    struct timespec began, now;
    is_half_loaded = 1;
    clock_gettime(CLOCK_MONOTONIC, &began);
    do clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - began.tv_sec) * 1000 + (now.tv_nsec - began.tv_nsec) / 1000000 < 50);
    is_half_loaded = 0;
}
#endif

static void *work(void *unused) { return free(strdup("text")), NULL; }

// Gives the number in `argument`, plus 1000 for each call so far.
int entry(const char *argument) {
    static int calls;
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) == 0) pthread_detach(thread);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx")) __asm__ volatile("vzeroall");
#else
    __asm__ volatile("movi v7.16b, 0; mov x7, 0" : : : "v7", "x7");
#endif
    errno = EDOM;
    return ++calls * 1000 + atoi(argument);
}
