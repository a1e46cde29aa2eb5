/* The model NIC and its control plane, from tests/loader. */
#include "bellwire.h"

#define LOADER_BUFFER_BYTES 2112

typedef struct {
    void *loader;
    uint8_t completions[BW_DESCRIPTOR_BYTES];
    uint8_t receives[BW_DESCRIPTOR_BYTES];
    uint8_t datagrams[BW_DESCRIPTOR_BYTES];
    void *buffers;
    size_t buffers_bytes;
    uint64_t secret;
    uint32_t dc_target;
} loader_port;

loader_port loader_open(uint16_t lid, bool dc);
/* Lets every NIC finish what it has been given. */
void loader_step(void);
void loader_fail_queues(void *loader);

void loader_ring(void *loader, uint64_t address, const uint8_t *word);
int32_t loader_create_queue(void *loader, void *descriptor);
int32_t loader_find_path(void *loader, const bw_location *to, uint8_t *path);
int32_t loader_connect_queue(void *loader, uint32_t qpn, const bw_peer_queue *peer);
void loader_reset_queue(void *loader, uint32_t qpn);
uint32_t loader_take_events(void *loader);
int32_t loader_register(void *loader, size_t start, size_t len, uint32_t access, bw_key *key);
void loader_deregister(void *loader, size_t start, size_t len, bw_key key);
