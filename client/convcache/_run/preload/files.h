/* Lets each library's hook see the files that the job opens as streams. */
#pragma once

#include <stdio.h>

/* It returns a stream in the file's place, or NULL to have the file opened as usual. */
typedef FILE *opener(const char *path, const char *mode);

/* Call this from a constructor. */
void watch_openings(opener *open);
