/* until_killed SEED VICTIM SPARED MICROSECONDS
 *
 * Runs the seed's collectives until one fails. After the first SPARED of them, the rank VICTIM gets
 * SIGKILL once it has spent that long inside calls of the runtime. It prints each one that it
 * begins. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "checked.h"

static timer_t timer;
static struct itimerspec time_left;

static void run_timer(int inside) {
  static const struct itimerspec kStopped;
  if (inside) {
    timer_settime(timer, 0, &time_left, NULL);
    return;
  }
  timer_settime(timer, 0, &kStopped, &time_left);
  /* It ran out just as it was stopped, which may have cancelled the signal. */
  if (time_left.it_value.tv_sec == 0 && time_left.it_value.tv_nsec == 0) raise(SIGKILL);
}

static void doom(long microseconds) {
  struct sigevent death = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
  if (timer_create(CLOCK_MONOTONIC, &death, &timer) != 0) abort();
  time_left.it_value = (struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000 + 1};
  around_calls = run_timer;
}

/* Up to 4.4 MB. The classes are those in which data travels with the negotiation, in one exchange,
 * by halving, on several connections in several chunks, and in several pipeline steps. */
static int64_t some_elements(uint32_t bits) {
  static const int64_t kMax[] = {8, 8, 3000, 3000, 16000, 16000, 60000, 60000, 300000, 1100000};
  const int64_t most = kMax[bits % (sizeof kMax / sizeof *kMax)];
  return most - scramble(bits, 0) % (most / 2);
}

int main(int argc, char** argv) {
  if (argc != 5) {
    fputs("usage: until_killed SEED VICTIM SPARED MICROSECONDS\n", stderr);
    return 2;
  }
  const uint32_t seed = (uint32_t)strtoul(argv[1], NULL, 10);
  const uint32_t spared = (uint32_t)strtoul(argv[3], NULL, 10);
  signal(SIGTERM, SIG_IGN); /* The launcher must not be what ends a survivor's wait. */
  const int is_victim = start_rank().rank == strtol(argv[2], NULL, 10);
  run_checked((Collective){BARRIER, 0, 0, NULL}); /* All have left hvd_init. */
  for (uint32_t step = 0;; ++step) {
    const uint32_t salt = scramble(seed, step);
    const Collective next = {(Kind)(scramble(salt, 1) % KINDS), some_elements(scramble(salt, 2)),
                             salt, NULL};
    if (is_victim && step == spared) doom(strtol(argv[4], NULL, 10));
    if (is_victim) printf("in %s of %lld\n", kKindNames[next.kind], (long long)next.elements);
    run_checked(next);
  }
}
