/* A freestanding program for QEMU's AArch64 `virt` machine, with no C library and no start-up code
 * but its own. It runs the tests and exits by semihosting. */
#include "test.h"

__asm__(".section .text.start, \"ax\"\n"
        ".global _start\n"
        "_start: ldr x0, =stack_end\n"
        "mov sp, x0\n"
        "b run\n"
        ".bss\n"
        ".balign 16\n"
        ".space 1 << 17\n"
        "stack_end:\n"
        ".text");

static void semihost(uintptr_t operation, const void *argument) {
    __asm__ volatile("mov x0, %0; mov x1, %1; hlt 0xf000"
                     :
                     : "r"(operation), "r"(argument)
                     : "x0", "x1", "memory");
}

static void leave(uintptr_t status) {
    const uintptr_t application_exit[] = {0x20026, status};
    semihost(0x18, application_exit);
}

void print(const char *text) {
    semihost(0x04, text);
}

void print_number(size_t number) {
    const char digit[] = {(char)('0' + number % 10), 0};
    if (number >= 10) print_number(number / 10);
    print(digit);
}

void bw_panic(const char *file, size_t file_len, uint32_t line) {
    while (file_len--) semihost(0x03, file++);
    print(":");
    print_number(line);
    print(": panic\n");
    leave(101);
}

static unsigned checks;

void check(bool is_true, const char *text, const char *file, unsigned line) {
    checks++;
    if (is_true) return;
    print(file);
    print(":");
    print_number(line);
    print(": failed: ");
    print(text);
    print("\n");
    leave(1);
}

void expect(int32_t wanted, int32_t got, const char *text, const char *file, unsigned line) {
    if (got != wanted) {
        print(bw_status_name(got));
        print(" at ");
    }
    check(got == wanted, text, file, line);
}

bool same(const void *left, const void *right, size_t len) {
    const unsigned char *a = left, *b = right;
    while (len && *a++ == *b++) len--;
    return len == 0;
}

void *dirty_storage(size_t len) {
    static unsigned char memory[8 << 20];
    static size_t used;
    unsigned char *start = memory + used + (((uintptr_t)memory + used + 1) & 1);
    used = (size_t)(start - memory) + len;
    CHECK(used <= sizeof memory);
    while (len) start[--len] = 0xff;
    return start;
}

void run(void);
void run(void) {
    CHECK(bw_api_version() == BW_API_VERSION);
    CHECK(bw_has_backend(BW_BACKEND_LOOPBACK) == HAS_LOOPBACK);
    CHECK(bw_has_backend(BW_BACKEND_MLX5) == HAS_MLX5);
    CHECK(!bw_has_backend(0) && !bw_has_backend(3));
    CHECK(same(bw_status_name(BW_ERR_STALE), "BW_ERR_STALE", sizeof "BW_ERR_STALE"));
    CHECK(same(bw_status_name(-1000), "unknown", sizeof "unknown"));
    test_blocks();
    test_queues();
    test_workers();
    print_number(checks);
    print(" checks passed\n");
    leave(0);
}
