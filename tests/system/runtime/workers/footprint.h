/* What this process takes from its host. */
#ifndef FOOTPRINT_H_
#define FOOTPRINT_H_

typedef enum Figure {
  DESCRIPTORS,
  SOCKETS,
  TCP_CONNECTIONS,
  THREADS,
  MAPPINGS,
  HEAP_KIB,    /* Allocated and not freed. */
  PRIVATE_KIB, /* Resident. */
  SHARED_KIB,  /* The shared memory that it has touched, which its host holds once. */
  PEAK_KIB,    /* Of all that is resident. */
  CPU_MS,
  FIGURES
} Figure;

typedef struct Footprint {
  double of[FIGURES];
} Footprint;

Footprint measure_footprint(void);

/* Collective: rank 0 prints a line of JSON with the label, and the largest of each figure over the
 * ranks. */
void print_footprint(const char* label, Footprint footprint);

#endif /* FOOTPRINT_H_ */
