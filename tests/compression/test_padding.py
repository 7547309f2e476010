"""Padding is found by what the graph does with it, whatever the inputs are called."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.compression.models import encoder, matrix, model_of, normal, run, tokens
from tests.compression.pipelines import answer, pipeline_of


def with_mask(ending, name, operator, operand):
    """The encoder, with its own mask worked out from the input `name`."""
    model = encoder(ending)
    graph = model.graph
    if name == "input_ids":
        del graph.input[1]
    else:
        graph.input[1].name = name
    graph.initializer.append(numpy_helper.from_array(np.array(operand), "operand"))
    graph.node.insert(0, helper.make_node(operator, [name, "operand"], ["attention_mask"]))
    return model


FORMS = {
    "true at padding": (("mask", "Equal", 0), lambda x: {"mask": 1 - x["attention_mask"]}),
    "any name": (("valid", "Equal", 1), lambda x: {"valid": x["attention_mask"]}),
    "additive": (("bias2", "Equal", 0), lambda x: {"bias2": (x["attention_mask"] - 1) * 10_000}),
    "a token id": (("input_ids", "Greater", 0), lambda x: {}),
}


@pytest.mark.parametrize("ending", ["first", "tokens"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_mask_gives_the_same_model_and_report(form, ending):
    reading, other_inputs = FORMS[form]
    usual = tokens(300)
    given = {"input_ids": usual["input_ids"]} | other_inputs(usual)
    pipeline = pipeline_of(with_mask(ending, *reading), given, 0.6)
    lengths = {len(sample["input_ids"]) for sample in pipeline.split.fit.dataset.samples}
    assert lengths == set(usual["attention_mask"].sum(axis=1))
    found, expected = pipeline.run(), pipeline_of(encoder(ending), usual, 0.6).run()
    assert found.agreement.error == pytest.approx(expected.agreement.error, rel=0.02)


def test_the_report_is_true_where_the_mask_marks_padding():
    model = with_mask("first", *FORMS["true at padding"][0])
    samples, new = (
        {"input_ids": x["input_ids"], "mask": 1 - x["attention_mask"]}
        for x in (tokens(1500), tokens(3000, seed=1))
    )
    result = pipeline_of(model, samples, 0.8).run()
    same = np.mean(answer(result, new).argmax(1) == run(model, new)[0].argmax(1))
    assert same == pytest.approx(result.agreement.agreement, abs=result.agreement.uncertainty)


@pytest.mark.parametrize("reduced", ["y = ReduceMean<axes=[1], keepdims=0>(c)", "y = Identity(c)"])
def test_an_input_that_is_called_a_mask_but_hides_nothing_is_no_padding(reduced):
    text = f"""m (float[n, t, 16] x, float[n, t] attention_mask) => (float[] y) {{
        a = Unsqueeze(attention_mask, last) b = Add(x, a) c = MatMul(b, w) {reduced}
    }}"""
    model = model_of(text, w=matrix(16, 16), last=[-1])
    model.graph.output[0].type.tensor_type.ClearField("shape")
    samples = {"x": normal(50, 12, 16), "attention_mask": np.float32(tokens(50)["attention_mask"])}
    assert pipeline_of(model, samples).split.fit.dataset.padding is None


def test_padding_on_the_left_is_found_too():
    samples = {name: x[:, ::-1] for name, x in tokens(100).items()}
    batch = pipeline_of(encoder("tokens"), samples).split.fit[0]
    np.testing.assert_array_equal(batch.real, batch["attention_mask"] == 1)


def test_a_sample_that_differs_only_in_its_padding_is_a_repeat():
    one, other = tokens(100, padding=0), tokens(100, padding=7)
    samples = {name: np.concatenate([one[name], other[name]]) for name in one}
    assert len(pipeline_of(encoder(), samples).split.fit.dataset) == 100
