/* Runs the cases whose `file:name` contains the argument. They hold on UCX as well. */
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { PATIENCE_SECONDS = 120 };

static struct test {
    char name[128];
    void (*body)(void);
    int options;
} tests[128];
static size_t test_count;

void add_case(const char *file, const char *name, void (*body)(void), int options) {
    CHECK(test_count < COUNT(tests));
    struct test *test = &tests[test_count++];
    *test = (struct test){.body = body, .options = options};
    snprintf(test->name, sizeof test->name, "%.*s:%s", (int)strcspn(file, "."), file, name);
}

static bool passes(const struct test *test) {
    int sockets[2];
    pid_t pids[2];
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    for (int side = 0; side < 2; side++) {
        CHECK((pids[side] = fork()) >= 0);
        if (pids[side]) continue;
        close(sockets[!side]);
        alarm(PATIENCE_SECONDS);
        run_rank(side, sockets[side], test->body, test->options);
        exit(0);
    }
    EACH(socket, sockets) close(*socket);
    for (int ended = 0; ended < 2; ended++) {
        int status, side = wait(&status) == pids[1];
        if (status == (side && test->options & KILLED ? SIGKILL : 0)) continue;
        fprintf(stderr, "FAILED %s: rank %d: %s\n", test->name, side,
                WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "exited");
        if (!ended) kill(pids[!side], SIGKILL), wait(NULL);
        return false;
    }
    return true;
}

int main(int count, char **arguments) {
    int tally[2] = {0};
    for (size_t i = 0; i < test_count; i++)
        if (count < 2 || strstr(tests[i].name, arguments[1])) tally[passes(&tests[i])]++;
    printf("passed %d failed %d\n", tally[true], tally[false]);
    return tally[false] || !tally[true];
}
