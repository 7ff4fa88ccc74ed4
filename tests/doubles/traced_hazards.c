// Does one thing that a preloaded library might break, named by its argument, and prints how it went.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int status_of(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

// A driver call that fails, as the tracer sees one.
static int poke(void) {
    char fields[48] = {0};
    return ioctl(-1, 3ul << 30 | 48 << 16 | 'F' << 8 | 0x2b, fields) == -1 && errno == EBADF;
}

static void *fork_often(void *sum) {
    for (int round = 0; round < 25; round++) {
        pid_t child = fork();
        if (!child) _exit(poke());
        __atomic_add_fetch((int *)sum, poke() + status_of(child), __ATOMIC_RELAXED);
    }
    return NULL;
}

int main(int count, char **words) {
    const char *what = words[1];
    int result = errno;
    if (!strcmp(what, "threads")) {
        pthread_t threads[8];
        for (int i = 0; i < 8; i++) pthread_create(&threads[i], NULL, fork_often, &result);
        for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(what, "vfork")) {
        pid_t child = vfork();
        if (!child) execl("/bin/sh", "sh", "-c", "exit 9", NULL), _exit(1);
        result = status_of(child) + poke();
    } else if (!strcmp(what, "clone")) {
        pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (!child) _exit(poke() + 4);
        result = status_of(child);
    } else if (!strcmp(what, "descriptors")) {
        result = open("/dev/null", O_RDONLY);
        for (int descriptor = 3; descriptor < 4096; descriptor++) close(descriptor);
        result += 10 * poke();
    } else if (!strcmp(what, "lookups")) {
        result = !dlerror() + 2 * !dlsym(RTLD_DEFAULT, "cuInit") + 4 * !!dlerror() + 8 * !!dlsym(RTLD_NEXT, "puts");
        result += 16 * !dlerror() + 32 * !dlsym(RTLD_DEFAULT, "cublasLtMatmul");
    }
    free(malloc(100));
    printf("%s %d\n", what, result);
    return count + 40;
}
