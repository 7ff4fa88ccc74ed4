/* Prints the number of each signal that it gets, a line each, until its input ends. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

static void print(int number) {
    char line[] = {'0' + number / 10, '0' + number % 10, '\n'};
    if (write(1, line, sizeof line) < 0) _exit(1);
}

int main(void) {
    struct sigaction action = {.sa_handler = print};
    char byte;
    for (int number = 1; number <= SIGRTMAX; number++) sigaction(number, &action, 0);
    print(0);
    while (read(0, &byte, 1) < 0 && errno == EINTR) {}
    return 0;
}
