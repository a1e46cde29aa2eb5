#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rig.h"

#define PRINTED(text, call)                            \
    do {                                               \
        size_t length;                                 \
        FILE *stream = open_memstream(&text, &length); \
        call;                                          \
        fclose(stream);                                \
    } while (0)

CASE(the_library_describes_itself, 0) {
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    CHECK(major == 1 && minor == 22 && !strncmp(ucp_get_version_string(), "1.22.", 5));
    ucp_lib_attr_t library = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    OK(ucp_lib_query(&library));
    EQUAL(library.max_thread_level, UCS_THREAD_MODE_MULTI);
    CHECK(!strcmp(ucs_status_string(UCS_OK), "Success"));

    char *texts[4];
    PRINTED(texts[0], ucp_context_print_info(context, stream));
    PRINTED(texts[1], ucp_worker_print_info(worker, stream));
    PRINTED(texts[2], ucp_ep_print_info(ep, stream));
    PRINTED(texts[3], ucp_mem_print_info("4096", context, stream));
    EACH(text, texts) CHECK(**text == '#');

    ucp_ep_evaluate_perf_attr_t estimates[2];
    for (size_t i = 0; i < 2; i++) {
        ucp_ep_evaluate_perf_param_t size = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 8 + (i << 24)};
        estimates[i].field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME;
        OK(ucp_ep_evaluate_perf(ep, &size, &estimates[i]));
    }
    CHECK(0 < estimates[0].estimated_time && estimates[0].estimated_time < estimates[1].estimated_time);
}

CASE(a_configuration_is_read_changed_and_printed, UNCONNECTED) {
    ucp_config_t *config;
    ucp_context_h second;
    char *text;
    setenv("PROGRAM_UCX_NET_DEVICES", "lo,lo", 1);
    OK(ucp_config_read("PROGRAM", NULL, &config));
    OK(ucp_config_modify(config, "TLS", "self,tcp"));
    EQUAL(ucp_config_modify(config, "RNDV_THRESH", "plenty"), UCS_ERR_INVALID_PARAM);
    PRINTED(text, ucp_config_print(config, stream, "title", UCS_CONFIG_PRINT_CONFIG));
    CHECK(strstr(text, "TLS=self,tcp\n") && strstr(text, "NET_DEVICES=lo,lo\n"));
    OK(ucp_config_modify(config, "NET_DEVICES", "lo"));
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    OK(ucp_init(&params, config, &second));
    ucp_config_release(config);
    ucp_cleanup(second);
}

CASE(things_keep_their_names, UNCONNECTED) {
    ucp_context_h named;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME,
                           .features = UCP_FEATURE_TAG, .name = "north"};
    ucp_context_attr_t of_context = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_init(&params, NULL, &named));
    OK(ucp_context_query(named, &of_context));
    CHECK(!strcmp(of_context.name, "north") && of_context.memory_types == UCS_BIT(UCS_MEMORY_TYPE_HOST));
    ucp_cleanup(named);

    const char *name = "a name that is longer than the room for one";
    ucp_worker_h second = make_worker((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_NAME, .name = name});
    ucp_worker_attr_t of_worker = {.field_mask = UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(second, &of_worker));
    CHECK(strlen(of_worker.name) == UCP_ENTITY_NAME_MAX - 1 && strstr(name, of_worker.name) == name);

    ucp_ep_attr_t of_ep = {.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA};
    ucp_ep_h own = make_ep(second, (ucp_ep_params_t){
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = of_worker.address});
    OK(ucp_ep_query(own, &of_ep));
    CHECK(of_ep.name[0] && of_ep.user_data == &failure);
    ucp_worker_release_address(second, of_worker.address);
    ucp_ep_destroy(own);
    ucp_worker_destroy(second);
}

CASE(an_address_names_its_worker, UNCONNECTED) {
    ucp_worker_h workers[] = {worker, worker, make_worker((ucp_worker_params_t){0})};
    ucp_worker_address_attr_t found[3];
    for (int i = 0; i < 3; i++) {
        ucp_address_t *address;
        size_t length;
        found[i].field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID;
        OK(ucp_worker_get_address(workers[i], &address, &length));
        OK(ucp_worker_address_query(address, &found[i]));
        ucp_worker_release_address(workers[i], address);
    }
    CHECK(found[0].worker_uid == found[1].worker_uid && found[0].worker_uid != found[2].worker_uid);
    ucp_worker_destroy(workers[2]);
}

/* Room that is full of rubbish, and ends where an unreadable page starts. */
static void *before_a_cliff(size_t length) {
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && !mprotect(pages + page, page, PROT_NONE));
    return memset(pages + page - length, 0xa5, length);
}

/* As a header that came before `field` defines it. */
#define OLD(type, name, field) type *volatile name = before_a_cliff((offsetof(type, field) + 7) & ~7)

CASE(structures_from_older_headers_are_shorter, 0) {
    ucp_context_h second;
    OLD(ucp_params_t, params, estimated_num_ppn);
    params->field_mask = UCP_PARAM_FIELD_FEATURES, params->features = UCP_FEATURE_TAG;
    OK(ucp_init_version(1, 6, params, NULL, &second));
    OLD(ucp_context_attr_t, of_context, memory_types);
    of_context->field_mask = UCP_ATTR_FIELD_REQUEST_SIZE | UCP_ATTR_FIELD_THREAD_MODE;
    OK(ucp_context_query(second, of_context));
    CHECK(of_context->request_size < 4096 && of_context->thread_mode == UCS_THREAD_MODE_SINGLE);

    ucp_worker_h other;
    OLD(ucp_worker_params_t, worker_params, flags);
    worker_params->field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker_params->thread_mode = UCS_THREAD_MODE_SERIALIZED;
    OK(ucp_worker_create(second, worker_params, &other));
    OLD(ucp_worker_attr_t, of_worker, max_am_header);
    of_worker->field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_ADDRESS;
    OK(ucp_worker_query(other, of_worker));
    EQUAL(of_worker->thread_mode, UCS_THREAD_MODE_SERIALIZED);

    ucp_ep_h own;
    OLD(ucp_ep_params_t, ep_params, conn_request);
    ep_params->field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, ep_params->address = of_worker->address;
    OK(ucp_ep_create(other, ep_params, &own));
    ucp_worker_release_address(other, of_worker->address);
    ucp_ep_destroy(own);
    ucp_worker_destroy(other);
    ucp_cleanup(second);

    ucp_mem_h memory;
    OLD(ucp_mem_map_params_t, map, prot);
    map->field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    map->address = &rank, map->length = sizeof rank;
    OK(ucp_mem_map(context, map, &memory));
    OK(ucp_mem_unmap(context, memory));

    int theirs;
    OLD(ucp_request_param_t, param, memory_type);
    param->op_attr_mask = 0;
    OK(finish(ucp_tag_send_nbx(ep, &rank, sizeof rank, 1, param)));
    OK(finish(ucp_tag_recv_nbx(worker, &theirs, sizeof theirs, 1, ALL_TAG_BITS, param)));
    EQUAL(theirs, !rank);
}

CASE(missing_parameters_are_refused, UNCONNECTED) {
    ucp_ep_h no_ep;
    ucp_listener_h no_listener;
    ucp_mem_h no_memory;
    ucp_mem_map_params_t no_address = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH, .length = 8};
    EQUAL(ucp_ep_create(worker, &(ucp_ep_params_t){0}, &no_ep), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_listener_create(worker, &(ucp_listener_params_t){0}, &no_listener), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_mem_map(context, &(ucp_mem_map_params_t){0}, &no_memory), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_mem_map(context, &no_address, &no_memory), UCS_ERR_INVALID_PARAM);
}

static int areas_in_use;
static void count_in(void *request) { areas_in_use++; }
static void count_out(void *request) { areas_in_use--; }

CASE(each_request_area_is_cleaned_up, UNCONNECTED) {
    ucp_context_h second;
    ucp_worker_h other;
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG, .request_size = 300, .request_init = count_in, .request_cleanup = count_out};
    OK(ucp_init(&params, NULL, &second));
    OK(ucp_worker_create(second, &(ucp_worker_params_t){0}, &other));
    void *requests[500];
    EACH(request, requests) {
        *request = ucp_tag_recv_nbx(other, NULL, 0, 1, ALL_TAG_BITS, &plain);
        fill(*request, params.request_size, request - requests);
    }
    CHECK(areas_in_use >= (int)COUNT(requests));
    EACH(request, requests) {
        ucp_request_cancel(other, *request);
        CHECK(matches(*request, params.request_size, request - requests));
        EQUAL(finish(*request), UCS_ERR_CANCELED);
    }
    ucp_worker_destroy(other);
    EQUAL(areas_in_use, 0);
    ucp_cleanup(second);
}
