// Go's monitor thread wakes every 70 µs for much of the time that Go is being called. With
// every core busy, each wake interrupts a copy or a small read. We keep spare Ps and never
// wait for the monitor to free one, so it gets a timer slack that lets it sleep far longer.
//
// Go has no setting for that. But a thread takes its creator's slack, and the monitor is the
// second that the runtime creates. The linker sends the runtime's calls here.
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>

#define MONITOR_SLACK_NS 4000000

__attribute__((weak)) int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
  static atomic_long created, usual;
  long number = ++created, own = prctl(PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L);
  if (number == 1) usual = own;
  if (own > 0) prctl(PR_SET_TIMERSLACK, number == 2 ? MONITOR_SLACK_NS : usual, 0L, 0L, 0L);
  int error = __real_pthread_create(thread, attributes, start, argument);
  if (own > 0) prctl(PR_SET_TIMERSLACK, own, 0L, 0L, 0L);
  return error;
}
