// What the stand-ins have in common.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

// An error that the real thing would return.
#define REFUSE(condition, error) if (condition) return error

// Behaviour that the real thing leaves undefined, or a limit of the stand-in.
#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "stand-in: %s: %s\n", __func__, #condition), abort()))

// Whether a variable's list of words has one.
static inline int listed(const char *variable, const char *word) { return getenv(variable) && strstr(getenv(variable), word); }

#define GPU_MEMORY (8ul << 30)

// Some of a GPU's pages, mapped where a NIC can copy them. A dma-buf is a file that holds one.
struct window {
  char *pages;
  size_t size;
};
