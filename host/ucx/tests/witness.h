/* Notes the calls that MPI or OpenSHMEM makes to libucp, which shows that it does not go round. */
#pragma once

enum traffic { TAGGED = 1, ACTIVE = 2, COPIES = 4, ATOMICS = 8 };

/* Which kinds of traffic this process has started since it last asked. */
int traffic_seen(void);
