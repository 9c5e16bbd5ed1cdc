import pytest
import transformers

from podserve.cluster import LLM, SamplingParams
from support import expected


@pytest.fixture(scope="module")
def llm(checkpoints, small):
    with LLM(checkpoints["llama"], max_queued_requests=2, **small) as llm:
        yield llm


def test_more_prompts_than_the_queue_holds_come_back_in_order(llm):
    cases = expected("llama") * 4
    results = llm.generate([case["prompt"] for case in cases], SamplingParams(temperature=0, max_tokens=1))
    assert [result.outputs[0].token_ids for result in results] == [case["output"][:1] for case in cases]
    assert llm.generate([]) == []


def test_text_and_chat_are_tokenized_and_decoded_as_in_transformers(llm, checkpoints):
    truth = transformers.AutoTokenizer.from_pretrained(checkpoints["llama"])
    messages = [{"role": "user", "content": "hi"}]
    (text,), (chat,) = llm.generate("the cat"), llm.chat(messages)
    assert text.prompt_token_ids == truth.encode("the cat")
    assert chat.prompt_token_ids == truth.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for (output,) in (text.outputs, chat.outputs):
        assert output.text == truth.decode(output.token_ids, skip_special_tokens=True)
    assert len(llm.chat([messages, messages])) == 2


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda llm: llm.generate(["fine", [1000]]), "Token id 1000"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "2 prompts but 1"),
        (lambda llm: llm.chat([{"content": "a"}]), r"messages\[0\].role"),
        (lambda llm: SamplingParams(top_p=2), "top_p"),
        (lambda llm: LLM("x", max_model_length=5), "Did you mean max_model_len"),
    ],
)
def test_bad_input_raises_value_error(llm, call, said):
    with pytest.raises(ValueError, match=said):
        call(llm)


def test_a_broken_chat_template_stops_start_up(checkpoints):
    with pytest.raises(ValueError, match="--chat-template"):
        LLM(checkpoints["llama"], chat_template="{% for %}")


def test_a_closed_llm_says_so(llm):
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")
