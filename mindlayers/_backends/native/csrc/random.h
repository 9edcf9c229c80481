/* Dropout masks from Philox4x64-10, the same bits that compat/reference/random.py describes. */

typedef struct {
    uint64_t seed, purpose, step, number, start;
    uint32_t threshold;
} draw;

/* Read a random draw. An operand of five words identifies it, and the call's last integer is the
 * smallest random word whose value is kept. */
static draw read_draw(call *c, idx place) {
    const uint64_t *words = values_of(c, place, U64, 5);
    REQUIRE(words && c->integer_count);
    return (draw){words[0], words[1], words[2],
                  words[3], words[4], (uint32_t)integer(c, c->integer_count - 1, 0, UINT32_MAX)};
}

/* Compute two blocks of eight random words. They are interleaved, as within a block each
 * multiplication waits for the one before. */
INLINE void philox(const draw *d, uint64_t block, uint32_t *words) {
    uint64_t state[2][4] = {{block + 1, d->number, d->step, 0}, {block + 2, d->number, d->step, 0}};
    uint64_t key[2] = {d->seed, d->purpose};
    UNROLL for (int round = 0; round < 10;
                round++, key[0] += 0x9E3779B97F4A7C15, key[1] += 0xBB67AE8584CAA73B)
        UNROLL for (int i = 0; i < 2; i++) {
            uint64_t *s = state[i];
            const unsigned __int128 a = (unsigned __int128)0xD2E7470EE14C6C93 * s[0];
            const unsigned __int128 b = (unsigned __int128)0xCA5A826395121157 * s[2];
            s[0] = (uint64_t)(b >> 64) ^ s[1] ^ key[0], s[1] = (uint64_t)b;
            s[2] = (uint64_t)(a >> 64) ^ s[3] ^ key[1], s[3] = (uint64_t)a;
        }
    memcpy(words, state, sizeof state);
}

/* Write whether each of `count` values is kept, from position `first` of the draw on. */
static void fill_mask(const draw *d, uint64_t first, idx count, uint8_t *keep) {
    first += d->start;
    for (idx done = 0; done < count;) {
        uint32_t words[256 + VL];
        const idx skipped = (first + done) % 8, run = MIN(256 - skipped, count - done);
        for (idx at = 0; at < skipped + run; at += 16)
            philox(d, (first + done) / 8 + at / 8, words + at);
        EACH_VECTOR(run, {
            store_bytes(keep + done + j, (load_words(words + skipped + j) >= d->threshold) & 1,
                        left);
        });
        done += run;
    }
}

enum { MASK_TASK = 8192 };
typedef struct {
    draw d;
    uint8_t *keep;
    idx count;
} mask_job;

static void mask_task(const void *given, idx item, int worker) {
    const mask_job *job = given;
    fill_mask(&job->d, item * MASK_TASK, MIN(MASK_TASK, job->count - item * MASK_TASK),
              job->keep + item * MASK_TASK);
}

static void keep_mask(call *c) {
    const idx count = count_of(operand(c, 0, BOOL, ANY));
    const mask_job job = {read_draw(c, 1), result_of(c, 0, BOOL, count), count};
    share(threads_for(c, 100. * count), CEIL(count, MASK_TASK), mask_task, &job);
}
