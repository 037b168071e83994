/* Marks what the shared library exports. Valid as C and as C++. */
#ifndef LOCKSTEP_EXPORT_H
#define LOCKSTEP_EXPORT_H

#define LOCKSTEP_API __attribute__((visibility("default")))

#endif
