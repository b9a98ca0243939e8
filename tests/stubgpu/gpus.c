#define _GNU_SOURCE
#include "gpus.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Device addresses are only numbers: nothing is mapped behind them, so a GPU costs no RAM.
   Each GPU has 256 TiB of them, above the host's and low enough to be exact in JavaScript. */
#define GPU_SHIFT 48
#define ALIGNMENT (2ull << 20)

static Gpu gpus[MAX_GPUS];
static int count, visible[MAX_GPUS], visible_total;
static size_t context_bytes;
static pthread_once_t gpus_once = PTHREAD_ONCE_INIT, visible_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int read_sizes(const char *variable, size_t *sizes) {
    char *text = getenv(variable);
    int n = 0;
    while (text && *text && n < MAX_GPUS) {
        sizes[n++] = strtoull(text, &text, 10);
        if (*text == ',') text++;
    }
    return n;
}

static void read_gpus(void) {
    size_t total[MAX_GPUS], foreign[MAX_GPUS] = {0}, context[MAX_GPUS] = {0};
    count = read_sizes("STUBGPU_CARDS", total);
    read_sizes("STUBGPU_FOREIGN", foreign);
    read_sizes("STUBGPU_CONTEXT", context);
    context_bytes = context[0];
    for (int i = 0; i < count; i++) {
        gpus[i] = (Gpu){.total = total[i], .foreign = foreign[i]};
        snprintf(gpus[i].uuid, sizeof gpus[i].uuid, "GPU-%02x000000-0000-0000-0000-000000000000", 0xa0 + i);
    }
}

static int find_gpu(const char *name) {
    if (strncmp(name, "GPU-", 4) == 0) {
        for (int i = 0; i < count; i++)
            if (strncmp(gpus[i].uuid, name, strlen(name)) == 0) return i;
        return -1;
    }
    char *end;
    long index = strtol(name, &end, 10);
    return end != name && index >= 0 && index < count ? (int)index : -1;
}

/* Like CUDA: read once, at the first CUDA call, cut off at the first invalid entry, void if a GPU repeats. */
static void read_visible(void) {
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    gpu_count();
    if (!setting) {
        for (; visible_total < count; visible_total++) visible[visible_total] = visible_total;
        return;
    }
    char *copy = strdup(setting), *rest = copy, *name;
    while ((name = strsep(&rest, ",")) && visible_total < MAX_GPUS && find_gpu(name) >= 0)
        visible[visible_total++] = find_gpu(name);
    for (int i = 0; i < visible_total; i++)
        for (int j = 0; j < i; j++)
            if (visible[i] == visible[j]) visible_total = 0;
    free(copy);
}

int gpu_count(void) { pthread_once(&gpus_once, read_gpus); return count; }
Gpu *gpu_at(int index) { return index >= 0 && index < gpu_count() ? &gpus[index] : NULL; }
int visible_count(void) { pthread_once(&visible_once, read_visible); return visible_total; }
Gpu *visible_gpu(int ordinal) { return ordinal >= 0 && ordinal < visible_count() ? &gpus[visible[ordinal]] : NULL; }
int gpu_index(const Gpu *gpu) { return (int)(gpu - gpus); }

bool has_quirk(const char *name) {
    const char *quirks = getenv("STUBGPU_QUIRKS");
    return quirks && strstr(quirks, name);
}

bool gpu_open_context(Gpu *gpu) {
    pthread_mutex_lock(&lock);
    bool open = gpu->has_context || context_bytes <= gpu_free(gpu);
    if (open && !gpu->has_context) gpu->own += context_bytes;
    gpu->has_context = open;
    pthread_mutex_unlock(&lock);
    return open;
}

size_t gpu_free(const Gpu *gpu) {
    size_t used = gpu->foreign + gpu->own;
    return used < gpu->total ? gpu->total - used : 0;
}

bool gpu_take(Gpu *gpu, size_t bytes) {
    if (!gpu_open_context(gpu)) return false;
    pthread_mutex_lock(&lock);
    bool fits = bytes <= gpu_free(gpu) || has_quirk("spills");
    if (fits) gpu->own += bytes;
    pthread_mutex_unlock(&lock);
    return fits;
}

void gpu_release(Gpu *gpu, size_t bytes) {
    pthread_mutex_lock(&lock);
    gpu->own -= bytes;
    pthread_mutex_unlock(&lock);
}

void *reserve_addresses(size_t bytes) {
    static uintptr_t next[MAX_GPUS];
    uintptr_t ordinal = current_ordinal();
    size_t span = (bytes + ALIGNMENT) / ALIGNMENT * ALIGNMENT;
    return (void *)(((ordinal + 1) << GPU_SHIFT) + __atomic_fetch_add(&next[ordinal], span, __ATOMIC_RELAXED));
}

int ordinal_of(const void *pointer) { return (int)((uintptr_t)pointer >> GPU_SHIFT) - 1; }

void *new_handle(void) {
    static uintptr_t next = 0x10000;
    return (void *)__atomic_add_fetch(&next, 16, __ATOMIC_RELAXED);
}
