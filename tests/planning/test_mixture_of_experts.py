import pytest
from support.gpt import tiny_gpt
from support.studies import Project


@pytest.mark.parametrize("field", ["router_aux_loss_coef", "output_router_logits", "num_experts"])
def test_a_router_s_loss_that_is_asked_for_gets_a_warning(tmp_path, caplog, field):
    model = {"type": "qwen2_moe", "config": {field: 1}}
    Project(tmp_path, pretrain={"gpt": tiny_gpt(model)}).plan()
    assert (f"'{field}' has no effect" in caplog.text) == ("router" in field)
