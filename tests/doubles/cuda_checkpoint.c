// The driver's checkpoint calls, which act on another process. Built into the same library as traced_cuda.c.
// Under $STANDIN_DIR, state-PID is the state's number, and each call that changes it appends its name to checkpoint-calls.
// A file fail-NAME holds the error for that call to give, and then perhaps the state to leave. While a file hold-NAME
// exists, that call does not return. A parked process's usage files are set aside, so NVML does not list it.
// The process's own part is done by a thread in it, which waits on the named pipe control-PID.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RUNNING, LOCKED, CHECKPOINTED, NOT_INITIALIZED = 3, ILLEGAL_STATE = 401 };

#define PATH(...) path_of((char[4096]){0}, (snprintf(name, sizeof name, __VA_ARGS__), name))
static _Thread_local char name[256];
static const char *path_of(char *path, const char *name) { return sprintf(path, "%s/%s", getenv("STANDIN_DIR"), name), path; }

static int read_numbers(const char *path, int *first, int *second) {
    FILE *file = fopen(path, "r");
    int count = file ? fscanf(file, "%d %d", first, second) : 0;
    if (file) fclose(file);
    return count;
}

static void write_text(const char *path, const char *mode, const char *text) {
    FILE *file = fopen(path, mode);
    fprintf(file, "%s\n", text), fclose(file);
}

static void *wait_for_commands(void *work) {
    for (int pipe; (pipe = open(PATH("control-%d", getpid()), O_RDONLY | O_CLOEXEC)) >= 0;) {
        char restoring;
        int got = read(pipe, &restoring, 1);
        close(pipe);
        if (got == 1) ((void (*)(int))work)(restoring), write_text(PATH("done-%d", getpid()), "w", "");
    }
    return NULL;
}

__attribute__((visibility("hidden"))) void serve_checkpoints(void (*work)(int)) {
    pthread_t thread;
    sigset_t all, before;
    if (mkfifo(PATH("control-%d", getpid()), 0600)) return;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, wait_for_commands, work);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void command(int pid, char restoring) {
    int pipe = open(PATH("control-%d", pid), O_WRONLY);
    if (pipe < 0 || write(pipe, &restoring, 1) != 1) return;
    close(pipe);
    while (unlink(PATH("done-%d", pid)) && !kill(pid, 0)) usleep(1000);
}

int cuCheckpointProcessGetState(int pid, int *state) {
    *state = RUNNING;
    if (read_numbers(PATH("state-%d", pid), state, &(int){0}) > 0) return 0;
    for (int gpu = 0; gpu < 10; gpu++)
        if (!access(PATH("usage/%d/%d", gpu, pid), F_OK)) return 0;
    return NOT_INITIALIZED;
}

static int change(const char *call, int pid, int from, int to) {
    int state, error = 0, left = from;
    write_text(PATH("checkpoint-calls"), "a", call);
    while (!access(PATH("hold-%s", call), F_OK)) usleep(5000);
    if (cuCheckpointProcessGetState(pid, &state) || state != from) return ILLEGAL_STATE;
    read_numbers(PATH("fail-%s", call), &error, &left);
    if (!error && from == CHECKPOINTED) command(pid, 1);
    for (int gpu = 0; gpu < 10 && !error; gpu++) {
        const char *listed = PATH("usage/%d/%d", gpu, pid);
        const char *aside = PATH("parked-%d-%d", gpu, pid);
        if (to == CHECKPOINTED) rename(listed, aside);
        if (from == CHECKPOINTED) rename(aside, listed);
    }
    if (!error && to == CHECKPOINTED) command(pid, 0);
    write_text(PATH("state-%d", pid), "w", (char[]){'0' + (error ? left : to), 0});
    return error;
}

// With no time limit, the real one can wait for ever.
int cuCheckpointProcessLock(int pid, unsigned *limit) { return *limit ? change("Lock", pid, RUNNING, LOCKED) : 1; }
int cuCheckpointProcessCheckpoint(int pid) { return change("Checkpoint", pid, LOCKED, CHECKPOINTED); }
int cuCheckpointProcessRestore(int pid) { return change("Restore", pid, CHECKPOINTED, LOCKED); }
int cuCheckpointProcessUnlock(int pid) { return change("Unlock", pid, LOCKED, RUNNING); }
