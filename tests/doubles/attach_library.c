// A library to load into a running job. Its entry point spoils what a call may spoil, and starts a thread.
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#ifdef UNLOADABLE
extern int no_such_symbol;
int *needs_it = &no_such_symbol;
#endif

static void *work(void *unused) { return free(strdup("text")), NULL; }

// Gives the number in `argument`, plus 1000 for each call so far.
int entry(const char *argument) {
    static int calls;
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) == 0) pthread_detach(thread);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx")) __asm__ volatile("vzeroall");
#endif
    errno = EDOM;
    return ++calls * 1000 + atoi(argument);
}
