/* Half a round trip of 8 bytes through libfabric's shm provider: `fabric tagged|plain SECONDS`.
 * It prints "result NANOSECONDS". */
#include "pair.h"
#include "stamp.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

enum { TAG = 7 };

static bool is_tagged;
static char (*names)[256];
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;

static void idle(void) {
    if (cq) fi_cq_read(cq, NULL, 0);
}

/* An injected message has no completion, which makes it the quickest. */
static void send_word(uint64_t serial) {
    uint64_t word = pattern(serial, 0);
    ssize_t status;
    while ((status = is_tagged ? fi_tinject(ep, &word, 8, peer, TAG) : fi_inject(ep, &word, 8, peer)) == -FI_EAGAIN)
        idle();
    CHECK(status == 0);
}

static void ping_pong_step(void) {
    uint64_t word = 0;
    struct fi_cq_entry entry;
    ssize_t count;
    CHECK((is_tagged ? fi_trecv(ep, &word, 8, NULL, FI_ADDR_UNSPEC, TAG, 0, &word)
                     : fi_recv(ep, &word, 8, NULL, FI_ADDR_UNSPEC, &word)) == 0);
    if (rank == 0) send_word(2 * step);
    while ((count = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN) {}
    CHECK(count == 1 && entry.op_context == &word && word == pattern(2 * step + !rank, 0));
    if (rank == 1) send_word(2 * step + 1);
}

static double role(void) {
    struct fi_info *hints = fi_allocinfo(), *info;
    CHECK(hints);
    hints->caps = is_tagged ? FI_TAGGED : FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN; /* it then takes no locks */
    hints->fabric_attr->prov_name = strdup("shm");
    CHECK(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), NULL, NULL, 0, hints, &info) == 0);
    CHECK(strcmp(info->fabric_attr->prov_name, "shm") == 0);

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL) == 0 && fi_domain(fabric, info, &domain, NULL) == 0);
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL) == 0);
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE, .count = 2}, &av, NULL) == 0);
    CHECK(fi_endpoint(domain, info, &ep, NULL) == 0 && fi_ep_bind(ep, &av->fid, 0) == 0);
    CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) == 0 && fi_enable(ep) == 0);
    CHECK(fi_getname(&ep->fid, names[rank], &(size_t){sizeof *names}) == 0);
    barrier();
    CHECK(fi_av_insert(av, names[!rank], 1, &peer, 0, NULL) == 1);

    double ns = measure(ping_pong_step, 64) / 2;
    cq = NULL;
    barrier();
    CHECK(fi_close(&ep->fid) == 0); /* or its file stays in /dev/shm */
    return ns;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    is_tagged = strcmp(argv[1], "tagged") == 0;
    seconds = atof(argv[2]);
    names = map_shared(2 * sizeof *names);
    printf("result %.6g\n", run_pair(role));
    return 0;
}
