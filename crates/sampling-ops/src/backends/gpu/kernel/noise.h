// The noise of a draw, which is a pure function of the draw's key and an entrant's index.

// The arguments of a draw, which are all of Philox's input but the index of the word. PURPOSE is that of the race
// between blocks, plus 256 times the attempt.
enum { KEY_LOW, KEY_HIGH, PURPOSE, POSITION, STREAM, DRAW_WORDS };
// The two races of a draw. Each is added to PURPOSE, so that they have independent noise.
enum { BETWEEN_BLOCKS, BETWEEN_TOKENS };
typedef GLOBAL const u32 *Noise;

// The number of words that Philox gives for each counter.
enum { QUARTET = 4 };

// Philox4x32-10, as in `noise/philox.rs`.
FN uint4 philox(uint4 counter, u32 key_low, u32 key_high) {
    UNROLLED for (u32 turn = 0; turn < 10u; turn++) {
        u64 left = (u64)0xD2511F53u * counter.x, right = (u64)0xCD9E8D57u * counter.z;
        counter.x = (u32)(right >> 32) ^ counter.y ^ (key_low + turn * 0x9E3779B9u);
        counter.z = (u32)(left >> 32) ^ counter.w ^ (key_high + turn * 0xBB67AE85u);
        counter.y = (u32)right;
        counter.w = (u32)left;
    }
    return counter;
}

// Returns the random words of four entrants of a race, among which is entrant `index`.
FN uint4 noise_words(Noise noise, u32 race, u32 index) {
    uint4 counter = {index / QUARTET, noise[PURPOSE] + race, noise[POSITION], noise[STREAM]};
    return philox(counter, noise[KEY_LOW], noise[KEY_HIGH]);
}

// A word stands for a uniform number u. A float holds a small number well, so these give both u and 1 - u.
#define WORD_UNIT 2.3283064365386963e-10f
FN float uniform_of(u32 word) { return ((float)word + 0.5f) * WORD_UNIT; }
FN float complement_of(u32 word) { return larger(uniform_of(~word), 256.0f * WORD_UNIT); }

// Returns the exponential noise of entrant `index`, which is -ln(1 - u). The logarithm is computed from whichever of
// u and 1 - u is smaller, with the correction of `log_one_plus` for u.
FN float exponential(Noise noise, u32 race, u32 index) {
    u32 word = word_of(noise_words(noise, race, index), index % QUARTET);
    bool is_small = word >> 31 == 0u;
    float uniform = uniform_of(word), complement = is_small ? 1.0f - uniform : complement_of(word);
    float logarithm = -log_of(complement), corrected = logarithm * (uniform / larger(1.0f - complement, WORD_UNIT));
    return !is_small ? logarithm : complement == 1.0f ? uniform : corrected;
}

// Returns a quick estimate of the exponential noise of a word. It is at most 0.2% too low, and too high only by
// rounding.
FN float quick_exponential(u32 word) { return larger(uniform_of(word), -quick_log_two(complement_of(word)) * NATS_PER_BIT - 1e-6f); }
