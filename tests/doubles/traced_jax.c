// Stands in for libjax_common.so, whose errors reach Python through PyErr_SetString.
extern void *PyExc_ValueError;
void PyErr_SetString(void *, const char *);

int fail(const char *text) { return PyErr_SetString(PyExc_ValueError, text), 0; }
