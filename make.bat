@echo off
rem Windows has no make, so this does what `make demo` and `make test` do. It sets up .venv itself.
rem Choose the Python with `set PYTHON=C:\path\to\python.exe`.
setlocal
cd /d "%~dp0"
if not "%1"=="demo" if not "%1"=="test" (
    echo usage: .\make demo, or .\make test
    exit /b 2
)
if not defined PYTHON set PYTHON=python
if not exist .venv\Scripts\pip.exe (
    "%PYTHON%" -m venv .venv
    if errorlevel 1 exit /b 1
)

set EXTRAS=
if "%1"=="test" set EXTRAS=[test]
.venv\Scripts\python.exe -m pip install --quiet --editable ".%EXTRAS%"
if errorlevel 1 exit /b 1

if "%1"=="demo" (
    .venv\Scripts\rooftile.exe demo
) else (
    set PYTHONUTF8=1
    .venv\Scripts\pytest.exe -n 2 --dist worksteal -rfEs
)
exit /b %errorlevel%
