// Unicode's normalization forms, as a tokenizer.json asks for them.
#pragma once
#include "llmc/tokenizer/pattern.h"

namespace llmc {

// A sequence of forms comes to one: the last decides whether it composes, and any whether it is of the K kind.
struct NormalForm {
    bool composed = false, compatibility = false;
};

class Normalizer {
public:
    // `origin` is for messages.
    Normalizer(NormalForm form, const std::string& origin);

    // Takes valid UTF-8.
    std::string apply(std::string_view text);

private:
    NormalForm form_;
    Pattern stretches_, too_many_marks_;
};

}  // namespace llmc
