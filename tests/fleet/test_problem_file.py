import pytest

from rooftile import Error
from rooftile.fleet.problem_file import read_problems

EXPECTED = ["matmul f32 1024x3072x768", "matmul f64 8x16x32 batch 4 transpose_b"]
PLAIN = "op,dtype,m,n,k,batch,transpose_b\nmatmul,f32,1024,3072,768,,\nmatmul,f64,8,16,32,4,yes\n"


def read(tmp_path, data, *note):
    path = tmp_path / "problems.csv"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_problems(path, *note)


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        "sep=;\n" + PLAIN.replace(",", ";").replace("1024", "1.024").replace("768", "768,00"),
        PLAIN.replace(",", "\t").replace("3072", "3\u202f072"),
        PLAIN.replace("1024", '"1,024"').replace("768", "768.0").replace(",", ", ", 8),
        ("Größen für Q3,,\n,,\n" + PLAIN + ",,,,\n\n").encode("cp1252"),
        *(PLAIN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be")),
        PLAIN.replace("3072", "3\xa0072").encode("cp1252"),
        "id," + PLAIN.replace("\nm", "\n#1,m") + "# the end, at last\n",
        PLAIN.replace("batch", "Batch size") + "#matmul,f32,1,1,1\n",
        PLAIN + PLAIN,
        ',K,N,M,Dtype,Op,Notes,Transpose B,Batch\n,768,3072,1024,FP32,MatMul,"two\nlines",FALSE\n'
        ",32,16,8,torch.float64,matmul,,TRUE,4\n",
        "op,dtype,sizes,batch,transpose_b\nmatmul,f32,1024x3072x768\nmatmul,f64,8 × 16 × 32,4,1\n",
    ],
)
def test_a_file_reads_the_same_however_a_spreadsheet_saves_it(tmp_path, data):
    assert [str(problem) for problem in read(tmp_path, data)] == EXPECTED


@pytest.mark.parametrize(
    ("cell", "size"),
    [('"1,000"', 1000), ('"1,000.00"', 1000), ("1.000.000", 10**6), ("1.60E+01", 16), ("7.0", 7)],
)
def test_a_size_may_be_formatted(tmp_path, cell, size):
    (problem,) = read(tmp_path, f"op,dtype,m,n,k\nmatmul,f32,{cell},1,1")
    assert problem.sizes == (size, 1, 1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("fft,f32,1,1,1", "op is 'fft'"),
        ("softmax,f32,1,1,8", "softmax has none"),
        ("topk,f32,1,4,8", "k is 8, but n is only 4"),
        ("matmul,i16,1,1,1", "takes f32, f64"),
        ("matmul,f32,1,1", "k is missing"),
        ("matmul,f32,0,1,1", "m is '0'"),
        ("matmul,f32,1,-4,1", "n is '-4'"),
        ("matmul,f32,1,1,2.5", "k is '2.5'"),
        ("matmul,f32,1.02E+03,1,1", "in digits"),
        ("matmul,f32,128.000,1,1", "decimals or thousands"),
        ("matmul,f32,1,024,1,1,,no", "comma unquoted"),
        ("matmul,f32,1,024,8,8", "n is .024."),
        ("matmul,f32,1,1,1,,perhaps", "yes or no"),
        ("matmul,f32,1000000,1000000,1", "limit of 64 GiB"),
        (f"matmul,f32,{'9' * 5000},1,1", "whole number"),
        ('matmul,f32,1,1,"1\nmatmul,f32,2,2,2', "quote is not closed"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    with pytest.raises(Error, match=f"line 5: .*{cause}"):
        read(tmp_path, f"{PLAIN}\n{row}\n")


def test_every_bad_row_is_reported_at_once(tmp_path):
    with pytest.raises(Error, match=r"(?s)line 2: .*line 4: "):
        read(tmp_path, "op,dtype,m,n,k\nx,f32,1,1,1\nmatmul,f32,1,1,1\nmatmul,f32,1,1,?\n")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no header row"),
        (b"\x81\x8d\xff", r"CSV \(UTF-8\)"),
        ("matmul,f32,1,1,1\n" + PLAIN, "line 1: this row is above the header"),
        ("id,op,dtype,sizes\n#1,sofmax,f32,4x4\n", "line 2: op is 'sofmax'"),
        (PLAIN.replace("transpose_b", "tb"), "unknown column 'tb'. Name it transpose_b"),
        (PLAIN.replace("batch", "batch (optional)"), "Name it batch"),
        ("op,dtype,sizes,dil\nconv,f32,3x32x32x8x3,2\n", "Name it dilation"),
        ("op,dtype,m,n,k\n", "no problems"),
        (PLAIN.replace("batch", "batches"), "line 1: unknown column 'batches'"),
        (PLAIN.replace("batch", "m"), "two columns named m"),
        ("op,dtype,sizes\nmatmul,f32,4x4\n", "line 2: sizes is '4x4'"),
    ],
)
def test_a_file_that_is_no_table_of_problems_is_refused(tmp_path, data, cause):
    with pytest.raises(Error, match=cause):
        read(tmp_path, data)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("size", ["12\xa0800×768", "12'800×768"])
def test_symbols_in_sizes_are_read_in_each_encoding(tmp_path, size, encoding):
    text = f"op;dtype;sizes;notes\r\nsoftmax;f32;{size};€\r\nsum;f32;2x3;\r\n"
    problem, _ = read(tmp_path, text.encode(encoding))
    assert problem.sizes == (12800, 768)


def test_whatever_is_not_used_is_noted(tmp_path):
    row, notes = "conv,f32,3x32x32x8x3,2,41,x\n", []
    text = f"Layers\nop,dtype,sizes,pad,calls,,unfilled\n{row}#{row}{row}"
    (problem,) = read(tmp_path, text, notes.append)
    assert problem.options == (("padding", 2),)
    assert [note.partition(".csv, ")[2] for note in notes] == [
        "line 1: skipped, as it is above the header",
        "line 4: skipped, as it starts with #",
        "line 2: column 'calls' is not used",
        "line 2: column 6 is not used",
        "line 5: skipped, as it repeats line 3",
    ]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Error, match=r"can't read .*absent\.csv"):
        read_problems(tmp_path / "absent.csv")


def test_ops_share_a_file_and_a_note_may_resemble_a_column_of_an_op_that_is_absent(tmp_path):
    text = "op,dtype,sizes,kv_heads,causal,tags\nattention,bf16,8x1x512x64,2,yes,chat\n"
    problems = read(tmp_path, text + "Layer Norm,half,4x768,,no,\n")
    assert list(map(str, problems)) == [
        "attention bf16 8x1x512x64 kv_heads 2 causal",
        "layer_norm f16 4x768",
    ]
    with pytest.raises(Error, match="line 2: kv_heads is 3, but must divide heads"):
        read(tmp_path, text.replace(",2,", ",3,"))
