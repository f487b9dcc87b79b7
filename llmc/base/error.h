// Errors and notices. An error names the cause, the values seen and the remedy.
#pragma once
#include <stdexcept>
#include <string>

#define LLMC_PRINTF __attribute__((format(printf, 1, 2)))

namespace llmc {

// Ends the program with exit status 1.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A mistake on the command line: exit status 2.
struct UsageError : Error {
    using Error::Error;
};

// The run was asked to stop, and did so in good order.
struct Stopped : std::runtime_error {
    Stopped(const std::string& cause, int status) : std::runtime_error(cause), status(status) {}
    int status;
};

[[noreturn]] LLMC_PRINTF void fail(const char* format, ...);
[[noreturn]] LLMC_PRINTF void fail_usage(const char* format, ...);

// One line on stderr, about something that does not stop the run.
LLMC_PRINTF void notice(const char* format, ...);

// A result, on stdout.
LLMC_PRINTF void say(const char* format, ...);

// From now on this process shows errors only. Rank 0 speaks for all the ranks.
void keep_quiet();
bool is_quiet();

LLMC_PRINTF std::string strprintf(const char* format, ...);

// Text from a file or a flag, with control characters spelled out so that it cannot drive a terminal.
std::string printable(const std::string& text);

// The C library's words for the current errno.
std::string errno_text();

struct Failure {
    int status;
    std::string text;
};

// The exit status and the message for the exception being handled.
Failure current_failure();

// Prints the exception being handled and returns the exit status for it.
int report_current_error();

}  // namespace llmc
