/* One whole step on mean((w[ids] - 1)**2), as a floor for the others. WIDTH and RULE are set when compiling.
 *
 * Each thread owns the ids that leave its remainder, so threads share nothing. It reads a row for each id, sums
 * the gradients of equal ids through a small hash table, and then updates each distinct row once. */
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM };
enum { AHEAD = 8 }; /* How many rows are being fetched while one is worked on. */

typedef struct {
    float *w, *m, *v;
    int32_t *places, *distinct; /* Scratch for each thread: [buckets] and [ids]. */
    float *sums;                /* [ids][WIDTH] */
    int32_t ids, bucket_bits, threads;
    float rate, eps;
} Model;

static inline void fetch(const float *table, int64_t row) {
    for (int j = 0; j < WIDTH; j += 16) __builtin_prefetch(table + row * WIDTH + j, 1);
}

static inline void update(const Model *model, int64_t row, const float *restrict g, float c1, float c2) {
    const float rate = model->rate, eps = model->eps;
    float *restrict w = model->w + row * WIDTH;
    if (RULE == SGD) {
        for (int j = 0; j < WIDTH; j++) w[j] -= rate * g[j];
    } else if (RULE == ROWWISE_ADAGRAD) {
        float square = 0;
#pragma omp simd reduction(+ : square)
        for (int j = 0; j < WIDTH; j++) square += g[j] * g[j];
        const float factor = rate / (sqrtf(model->v[row] += square / WIDTH) + eps);
        for (int j = 0; j < WIDTH; j++) w[j] -= factor * g[j];
    } else if (RULE == ADAGRAD) {
        float *restrict v = model->v + row * WIDTH;
        for (int j = 0; j < WIDTH; j++) w[j] -= rate * g[j] / (sqrtf(v[j] += g[j] * g[j]) + eps);
    } else {
        float *restrict m = model->m + row * WIDTH, *restrict v = model->v + row * WIDTH;
        for (int j = 0; j < WIDTH; j++) {
            m[j] = 0.9f * m[j] + 0.1f * g[j];
            v[j] = 0.999f * v[j] + 0.001f * g[j] * g[j];
            w[j] -= rate * c1 * m[j] / (sqrtf(c2 * v[j]) + eps);
        }
    }
}

static float step_share(const Model *model, const int32_t *ids, uint32_t thread, float c1, float c2) {
    const int64_t size = model->ids, buckets = 1 << model->bucket_bits;
    const uint32_t threads = model->threads;
    int32_t *places = model->places + thread * buckets, *own = model->distinct + thread * size;
    float *sums = model->sums + thread * size * WIDTH, loss = 0;
    const float scale = 2.0f / size / WIDTH;

    int64_t owned = 0, count = 0;
    for (int64_t i = 0; i < size; i++) {
        own[owned] = ids[i];
        owned += (uint32_t)ids[i] % threads == thread;
    }
    memset(places, -1, buckets * sizeof *places);
    for (int64_t i = 0; i < owned; i++) { /* The distinct ids overwrite the front of `own`. */
        if (i + AHEAD < owned) fetch(model->w, own[i + AHEAD]);
        const int32_t id = own[i];
        uint32_t bucket = id * 2654435761u >> (32 - model->bucket_bits);
        while (places[bucket] >= 0 && own[places[bucket]] != id) bucket = (bucket + 1) & (buckets - 1);
        if (places[bucket] < 0) {
            memset(sums + count * WIDTH, 0, WIDTH * sizeof *sums);
            own[count] = id;
            places[bucket] = count++;
        }
        const float *restrict w = model->w + (int64_t)id * WIDTH;
        float *restrict g = sums + (int64_t)places[bucket] * WIDTH;
#pragma omp simd reduction(+ : loss)
        for (int j = 0; j < WIDTH; j++) {
            loss += (w[j] - 1) * (w[j] - 1);
            g[j] += scale * (w[j] - 1);
        }
    }
    for (int64_t i = 0; i < count; i++) {
        if (i + AHEAD < count) {
            fetch(model->w, own[i + AHEAD]);
            if (RULE == ADAM) fetch(model->m, own[i + AHEAD]);
            if (RULE == ADAM || RULE == ADAGRAD) fetch(model->v, own[i + AHEAD]);
            if (RULE == ROWWISE_ADAGRAD) __builtin_prefetch(model->v + own[i + AHEAD], 1);
        }
        update(model, own[i], sums + i * WIDTH, c1, c2);
    }
    return loss * scale / 2;
}

float step(const Model *model, const int32_t *ids, int count) {
    const float c1 = 1 / (1 - pow(0.9, count)), c2 = 1 / (1 - pow(0.999, count));
    float loss = 0;
#pragma omp parallel for reduction(+ : loss) num_threads(model->threads)
    for (int thread = 0; thread < model->threads; thread++) loss += step_share(model, ids, thread, c1, c2);
    return loss;
}
