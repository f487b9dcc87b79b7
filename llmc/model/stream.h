// The residual stream, and its gradient. Both start at zero.
#pragma once
#include "llmc/model/pass.h"

namespace llmc {

class Stream {
public:
    explicit Stream(Pass& pass) : tape_(pass.tape()) {}

    // x += dropout(branch). The sum waits for the norm that follows, so that one kernel does both.
    void add(Activation branch);

private:
    friend class Pass;

    Tape& tape_;
    Value* sum_ = nullptr;
};

class StreamGradient {
public:
    explicit StreamGradient(Pass& pass) : tape_(pass.tape()) {}

    // The gradient of the branch that was added last, among those that the backward pass has not yet gone through.
    Gradient of_branch();

    // dx += d, where `d` comes from the backward op of a norm that read the stream.
    void add(const Gradient& d);

private:
    Tape& tape_;
    Gradient sum_;
    const Value* undone_ = nullptr;  // the "x +=" that of_branch() has just gone through
};

}  // namespace llmc
