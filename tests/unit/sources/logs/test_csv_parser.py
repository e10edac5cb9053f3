"""Reading CSV files in the dialects that trainers and spreadsheets write."""

import pytest

from dldoctor.errors import InputError

HEADER = "step,mode,step_time,data_time"
RECORDS = [f"{step},train,1.{step // 100}50,0.{step // 100}50" for step in range(100, 1000, 100)]
CLEAN_CSV = "\n".join([HEADER, *RECORDS, ""])

CSV_VARIANTS = {
    "semicolons": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "uppercase": CLEAN_CSV.upper().replace("_", " "),
    "empty-rows": CLEAN_CSV.replace("\n", "\n,,,\n\n"),
    "title": "Run 7, as exported\n\n" + CLEAN_CSV,
    "quotes-with-bom": "\ufeff" + "\r\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN_CSV.split()),
    "totals": CLEAN_CSV + "Total,,13.9,4.9\n",
    "validation": CLEAN_CSV + "1,val,9.0,8.0\n",
    "descending": "\n".join([HEADER, *reversed(RECORDS)]),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_variant_equals_clean_csv(read_content, content):
    windows = read_content(content).windows
    assert windows == read_content(CLEAN_CSV).windows
    assert [window.data_s for window in windows[:2]] == pytest.approx([0.25, 0.35])


def test_constant_batch_column_ignored(read_content):
    records = [f"{index // 6},32,1.{index % 6},0.{index % 6}\n" for index in range(18)]
    record = read_content("epoch,batch,step_time,data_time\n" + "".join(records))
    assert record.ranks_printed == 1
    assert len(record.windows) == 17


def test_ambiguous_separator_error(read_content):
    with pytest.raises(InputError, match=r"'1,250'.*'step_ms'"):
        read_content("step;step_ms;data_ms\n1;1,250;300\n2;990;300\n")
