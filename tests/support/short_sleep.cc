// Preloaded while tests run side by side. A rank that waits for another calls sched_yield in a loop, and so
// takes the cores from the tests that have work to do. With this, it sleeps for a moment instead.
#include <unistd.h>

extern "C" int sched_yield() { return usleep(1); }
