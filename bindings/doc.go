// Package bindings is the flat surface that gopy turns into monarch_rdma._core.
//
// The control calls share one convention, whose Python side is `call` in native/go.c:
//
//   - An argument is a number, a boolean, text, or a JSON document as a string. Bytes, such
//     as a handle or a user's memory, are an address and a length, which Python keeps valid.
//   - The result is a number or a JSON document, with an error. Bytes in a document are base64.
//   - An error's text is a JSON report, from which Python makes an exception.
//   - Go's objects are known to Python by number, until [Free].
//   - A call keeps the GIL, so it must not wait. One that starts an operation takes a ticket
//     that Python has chosen and a timeout in seconds, and returns the ticket's state, with
//     the operation's size in the bits above.
//
// The functions of hot.go are called from C alone, and return no error.
package bindings
