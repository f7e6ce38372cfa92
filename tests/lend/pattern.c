#include "lend.h"

// The period is a prime number of words, so a stale or misplaced page never matches.
enum { PERIOD_WORDS = 65521, PERIOD = 4 * PERIOD_WORDS };

#define WORD (__COUNTER__ % PERIOD_WORDS + 1) * 0x9e3779b1u
#define WORDS_8 WORD, WORD, WORD, WORD, WORD, WORD, WORD, WORD
#define WORDS_64 WORDS_8, WORDS_8, WORDS_8, WORDS_8, WORDS_8, WORDS_8, WORDS_8, WORDS_8
#define WORDS_512 WORDS_64, WORDS_64, WORDS_64, WORDS_64, WORDS_64, WORDS_64, WORDS_64, WORDS_64
#define WORDS_4K WORDS_512, WORDS_512, WORDS_512, WORDS_512, WORDS_512, WORDS_512, WORDS_512, WORDS_512
#define WORDS_32K WORDS_4K, WORDS_4K, WORDS_4K, WORDS_4K, WORDS_4K, WORDS_4K, WORDS_4K, WORDS_4K

static const uint32_t words[] = {WORDS_32K, WORDS_32K, WORDS_32K, WORDS_32K};
_Static_assert(sizeof words >= PERIOD + PATTERN_SPAN, "a span may start anywhere in the period");

const char *pattern_at(size_t offset) { return (const char *)words + offset % PERIOD; }

void fill(char *bytes, size_t size, size_t offset) {
  for (size_t done = 0; done < size; done += PATTERN_SPAN)
    memcpy(bytes + done, pattern_at(offset + done), least(size - done, PATTERN_SPAN));
}

void accept_bytes(const char *bytes, size_t size) {
  for (size_t done = 0; done < size; done += PATTERN_SPAN)
    if (memcmp(bytes + done, pattern_at(current.received + done), least(size - done, PATTERN_SPAN)))
      errx(1, "wrong bytes among the %zu from offset %zu", size - done, current.received + done);
  current.received += size;
}
