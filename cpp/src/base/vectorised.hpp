#pragma once

#include <cstdint>  // For __GLIBC__.

// Compiles a function, with all that it calls, once for each vector width. Every width rounds
// alike, because nothing is contracted or reassociated.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define SHARDSTEP_VECTORISED __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define SHARDSTEP_VECTORISED
#endif
