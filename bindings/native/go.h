// What go.c offers to the files that call Go.
#pragma once
#include "native.h"

#include "core_go.h" // gopy's declarations

#define GO_FUNCTIONS(X) \
  X(Try) X(Transfer) X(NewAction) X(Free) X(AddRead) X(AddWrite) X(Wait) X(Glance) X(WaitForEvents) X(NextReleased)

extern struct Go {
#define DECLARE(name) __typeof__(bindings_##name) *name;
  GO_FUNCTIONS(DECLARE)
  bool linked, listening; // the latter once a thread drains its events
  long forks;
  PyObject *binding; // of the package that has linked, with its encode, scan and explain
} go;

enum { SUCCEEDED, PENDING, ENDED }; // the states of a ticket: see bindings/tickets.go
enum { STATE_BITS = 2 };            // above which the call that starts an operation gives its size

PyObject *not_linked(void);
PyObject *explain(void);
long long wait_in_go(long long ticket, double seconds);
