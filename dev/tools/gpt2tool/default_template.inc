// The chat template of a model that has none. chat.py reads the text in this literal, and the trainer includes it.
R"jinja({{- bos_token }}
{%- for message in messages %}
    {%- set content = message['content'].strip(' \t\n\r\v\f') %}
    {%- if message['role'] == 'system' %}
        {{- 'System: ' + content + '\n' }}
    {%- elif message['role'] == 'user' %}
        {{- 'User: ' + content + '\n' }}
    {%- elif message['role'] == 'assistant' %}
        {{- 'Assistant:' }}
        {%- generation %}
            {{- ' ' + content + eos_token }}
        {%- endgeneration %}
    {%- else %}
        {{- raise_exception('The role ' + message['role'] + ' is not system, user or assistant') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:' }}
{%- endif %})jinja"
