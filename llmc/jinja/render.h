// An interpreter for the part of Jinja that chat templates use, with the settings that transformers gives jinja2.
#pragma once
#include "llmc/jinja/value.h"

namespace llmc::jinja {

// Fails with the line and the name of anything that it does not support. A filter, a test, a method or a function
// counts only when it is reached, so a template's branches for tools may use any.
std::string render(std::string_view source, const Dict& variables);

}  // namespace llmc::jinja
