/* What the tests have in place of a C library. */
#include "bellwire.h"

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define EXPECT(status, call) expect(status, call, #call, __FILE__, __LINE__)
#define OK(call) EXPECT(BW_OK, call)

void check(bool is_true, const char *text, const char *file, unsigned line);
void expect(int32_t wanted, int32_t got, const char *text, const char *file, unsigned line);
void print(const char *text);
void print_number(size_t number);
bool same(const void *left, const void *right, size_t len);

/* Memory that is never given back. It is full of ones, and at an odd address. */
void *dirty_storage(size_t len);

/* The example in docs/firmware.md. */
int32_t say_hello(uint64_t (*now_ns)(void *), char reply[6]);

void test_blocks(void);
void test_queues(void);
void test_workers(void);
